"""A client of any MRD server."""

import contextlib
import socket
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import chain

from flowinfer.gadgets.server.limits import HEALTH_QUERY, Limits
from flowinfer.runtime.errors import FlowError, explained
from flowinfer.runtime.readers.mrd_messages import CLOSE, Kind, Message, StreamError, read_messages

CONNECT_TIMEOUT_S = 10.0


def exchange(host: str, port: int, messages: Iterable[Message], timeout_s: float = Limits.idle_s) -> Iterator[Message]:
    """Send ``messages`` and CLOSE while yielding the replies. An error that the server reports is raised."""
    with explained(f"cannot reach a server at {host}:{port}", OSError):
        connection = socket.create_connection((host, port), CONNECT_TIMEOUT_S)
    connection.settimeout(timeout_s)
    with connection, connection.makefile("rb") as stream, ThreadPoolExecutor(1) as pool:
        sending = pool.submit(_send_all, connection, messages)
        try:
            with explained("the connection to the server broke", OSError):
                for reply in read_messages(stream):
                    if reply.kind is Kind.ERROR or (reply.kind is Kind.TEXT and reply.text.startswith(b"ERROR")):
                        raise FlowError(
                            f"the server says: {reply.text.decode(errors='replace').removeprefix('ERROR').strip()}"
                        )
                    yield reply
        finally:
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
            sending.result()  # A fault in the input is the real cause of whatever followed it.


def _send_all(connection: socket.socket, messages: Iterable[Message]) -> None:
    try:
        with contextlib.suppress(OSError):  # The server has stopped listening; its reply says why.
            for message in chain(messages, [CLOSE]):
                connection.sendall(bytes(message))
    except Exception:
        # No CLOSE, so that the server does not take the part for a whole scan.
        with contextlib.suppress(OSError):
            connection.shutdown(socket.SHUT_WR)
        raise


def ask_health(host: str, port: int) -> str:
    replies = list(exchange(host, port, [Message.of_text(Kind.QUERY, HEALTH_QUERY, 0, 1)], CONNECT_TIMEOUT_S))
    if [reply.kind for reply in replies] != [Kind.RESPONSE]:
        raise StreamError(f"the server at {host}:{port} does not answer the health query")
    return replies[0].text.decode(errors="replace")
