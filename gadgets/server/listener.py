"""The MRD server: a thread for each connection."""

import contextlib
import logging
import socket
import socketserver
import sys
import threading
from typing import Any

from flowinfer.gadgets.server.service import Service
from flowinfer.gadgets.server.session import Session, hang_up
from flowinfer.runtime.errors import explained
from flowinfer.runtime.readers.mrd_messages import CLOSE, Kind, Message

log = logging.getLogger("flowinfer")
REFUSAL_WAIT_S = 2.0


class Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = sys.platform != "win32"
    request_queue_size = 128

    def __init__(self, service: Service, host: str, port: int) -> None:
        self._service = service
        self._sessions: set[Session] = set()
        self._lock = threading.Lock()
        self._is_stopping = False
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        with explained(f"cannot listen on {host}:{port}", OSError):
            super().__init__((host, port), socketserver.BaseRequestHandler)

    def finish_request(self, request: Any, client_address: Any) -> None:
        request.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        request.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        session = Session(self._service, request)
        with self._lock:
            if has_room := len(self._sessions) < self._service.limits.connections and not self._is_stopping:
                self._sessions.add(session)
        if not has_room:
            self._refuse(request)
            return
        try:
            session.run()
        finally:
            with self._lock:
                self._sessions.remove(session)

    def _refuse(self, connection: socket.socket) -> None:
        limit = self._service.limits.connections
        reason = (
            "is stopping" if self._is_stopping else f"has its limit of {limit} connections open (--max-connections)"
        )
        log.warning("refused a connection: the server %s", reason)
        with contextlib.suppress(OSError):
            connection.sendall(
                bytes(Message.of_text(Kind.TEXT, f"ERROR the server {reason}; send the scan again")) + bytes(CLOSE)
            )
        hang_up(connection, REFUSAL_WAIT_S)

    def handle_error(self, request: Any, client_address: Any) -> None:
        log.error("a connection ended with an internal error: %s", type(sys.exception()).__name__)

    def server_close(self) -> None:
        """Stop listening, and wait for the scans that have begun."""
        with self._lock:
            self._is_stopping = True
            for session in self._sessions:
                session.stop_if_unused()
        super().server_close()
