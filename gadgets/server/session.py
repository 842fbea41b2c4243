"""One connection, from its configuration to CLOSE."""

import contextlib
import logging
import socket
import time
import traceback
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path

from flowinfer.gadgets.server.inbox import Inbox
from flowinfer.gadgets.server.request import Request
from flowinfer.gadgets.server.service import Service
from flowinfer.runtime.data.header import Header
from flowinfer.runtime.data.provenance import Trace, new_scan_id
from flowinfer.runtime.data.readouts import RawScan
from flowinfer.runtime.data.result import Result, remarks_on_scan
from flowinfer.runtime.errors import FlowError, first_line, library_texts, redacted, unforeseen
from flowinfer.runtime.readers.mrd_messages import CLOSE, Kind, Message, StreamError, read_messages
from flowinfer.runtime.readers.mrd_stream import scan_from_messages
from flowinfer.runtime.settings.merging import Choices
from flowinfer.runtime.writers.mrd import image_messages

log = logging.getLogger("flowinfer")


def hang_up(connection: socket.socket, timeout_s: float) -> bool:
    """Wait for the peer to close, as closing with unread input would reset the connection and lose what was sent.

    Return True if the peer closed in good order, which it does only once it has read everything.
    """
    deadline = time.monotonic() + timeout_s
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_WR)
        while (remaining_s := deadline - time.monotonic()) > 0:
            connection.settimeout(remaining_s)
            if not connection.recv(2**20):
                return not connection.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
    return False


class Session:
    def __init__(self, service: Service, connection: socket.socket, handshake: Sequence[Message] = ()) -> None:
        """With a ``handshake``, Gadgetron's launcher has read those messages, and will send CLOSE itself."""
        self.name = new_scan_id()
        self._service, self._connection = service, connection
        self._is_launched = bool(handshake)
        self._request = Request(is_stage=self._is_launched)
        self._inbox = Inbox(service, self.name, chain(handshake, self._read()), self._send)
        self._unlogged: list[str] = []
        """What libraries have said about the peer's data, which may repeat some of it."""
        self._started = self._received = time.perf_counter()

    def stop_if_unused(self) -> None:
        """End a connection on which no scan has begun."""
        if not self._inbox.has_begun:
            with contextlib.suppress(OSError):
                self._connection.shutdown(socket.SHUT_RD)

    def run(self) -> None:
        try:
            outcome = self._serve()
            if outcome:
                size = f"{self._inbox.image_readouts} readouts, {self._inbox.received_bytes / 1e6:.1f} MB"
                seconds = time.perf_counter() - self._started
                log.info("scan %s: %s, %.1f s: %s", self.name, size, seconds, redacted(outcome, self._unlogged))
        finally:
            self._service.memory.release(self.name)

    def _serve(self) -> str | None:
        """Serve the scan, and return its outcome for the log."""
        inbox = self._inbox
        try:
            scan = scan_from_messages(inbox.messages)
            if inbox.is_adjustment:
                return self._take_adjustment()
            results = self._reconstruct(scan)
            self._store_noise()
            self._deliver(results)
        except Exception as error:
            reason, is_readable = self._reason(error), not isinstance(error, StreamError)
        else:
            solution, warnings = results[-1].solution, remarks_on_scan(results).warnings
            outcome = (
                f"done, chain {self._request.chain_name}, {len(results)} x {results[-1].images.shape}, "
                f"R {solution.rate:.1f}, {solution.model} on {solution.engine}, "
                f"residual {solution.data_residual:.3f}, {len(warnings)} warning(s), "
                f"last image {time.perf_counter() - self._received:.2f} s after the last readout"
            )
            del results
            self._service.memory.release(self.name)
            if not self._close():
                return f"{outcome}, but the peer may not have read the images; {inbox.recording.keep()}"
            inbox.recording.discard()
            return outcome
        # Out here the exception is gone, and with it the samples that its frames held.
        return self._fail(reason, is_readable)

    def _take_adjustment(self) -> str:
        self._inbox.drain()
        has_noise = self._store_noise()
        self._inbox.recording.discard()
        self._close()
        return "noise measurement stored" if has_noise else "an adjustment without noise was passed over"

    def _reconstruct(self, scan: RawScan) -> list[Result]:
        self._request.read(self._inbox.configuration)
        header = self._inbox.header or Header(scan.header_xml)
        chosen = self._request.choose(self._service.chains, header.user_parameters, scan.parameters)
        choices = Choices(self._service.saved_settings, peer=self._request.properties)
        return chosen.run(scan, choices, trace=Trace("server", scan_id=self.name))

    def _deliver(self, results: list[Result]) -> None:
        # Text is fatal to a Gadgetron, which any sender of configuration text may be. Image comments say the same.
        configuration = self._inbox.configuration
        if configuration is None or configuration.kind is Kind.CONFIG_FILE:
            remarks = remarks_on_scan(results)
            for level, lines in (("INFO", remarks.notes), ("WARNING", remarks.warnings)):
                for line in lines:
                    self._send(Message.of_text(Kind.TEXT, f"{level} {line}"))
        for number, result in enumerate(results):
            for message in image_messages(result, number):
                self._send(message)

    def _fail(self, reason: str, is_readable: bool) -> str | None:
        """Take in the rest of the scan before answering: a scanner that is told to close may stop sending it."""
        inbox = self._inbox
        try:
            if is_readable:
                inbox.drain()
                # A later scan may name this one's noise, whatever else was wrong with it.
                if (self._store_noise() or not inbox.has_begun) and not inbox.image_readouts:
                    inbox.recording.discard()
                    self._close()
                    return "noise measurement stored" if inbox.has_begun else None
        except FlowError as error:
            self._unlogged += library_texts(error)
            reason = f"{reason}; then: {error}" if inbox.has_begun and inbox.image_readouts else str(error)
        self._service.memory.release(self.name)
        if inbox.image_readouts:
            reason = f"{reason}; {inbox.recording.keep()}"
        else:
            inbox.recording.discard()
        with contextlib.suppress(FlowError):  # For the role, if the scan failed before the request was read.
            self._request.read(inbox.configuration)
        with contextlib.suppress(StreamError):
            self._connection.settimeout(self._service.limits.brief_s)
            self._send(
                Message.of_text(Kind.ERROR, reason)
                if self._request.is_stage
                else Message.of_text(Kind.TEXT, f"ERROR {reason}")
            )
        self._close()
        return f"failed: {reason}" if inbox.received_bytes else None

    def _store_noise(self) -> bool:
        """Store the noise, and return whether there was any. Noise without an ID is dropped, as no scan can name it."""
        inbox = self._inbox
        if inbox.noise and inbox.header and inbox.header.measurement_id:
            try:
                self._service.noise.save(inbox.header.measurement_id, inbox.noise)
            except (FlowError, OSError):
                if inbox.is_adjustment or not inbox.image_readouts:
                    raise FlowError("the noise measurement could not be stored on the server") from None
        return bool(inbox.noise)

    def _read(self) -> Iterator[Message]:
        limits = self._service.limits
        timeout_s = limits.idle_s if self._is_launched else limits.brief_s
        try:
            self._connection.settimeout(timeout_s)
            with self._connection.makefile("rb") as stream:
                for message in read_messages(stream):
                    if message.kind is Kind.HEADER:
                        self._connection.settimeout(timeout_s := limits.idle_s)
                    yield message
        except TimeoutError:
            raise StreamError(f"the peer sent nothing for {timeout_s:g} s") from None
        except OSError as error:
            raise StreamError(f"the connection broke: {error.strerror}") from None
        self._received = time.perf_counter()

    def _send(self, message: Message) -> None:
        try:
            self._connection.sendall(bytes(message))
        except OSError as error:
            # Part of a message may be out, so nothing more can follow it.
            with contextlib.suppress(OSError):
                self._connection.shutdown(socket.SHUT_WR)
            raise StreamError(f"the peer does not take the reply: {error.strerror or 'timed out'}") from None

    def _close(self) -> bool:
        """Send CLOSE, and return whether the peer has read everything, as far as can be told."""
        if self._is_launched:
            return True
        try:
            self._send(CLOSE)
        except StreamError:
            return False
        return hang_up(self._connection, self._service.limits.brief_s)

    def _reason(self, error: Exception) -> str:
        self._unlogged += library_texts(error)
        # An unforeseen error's text may hold patient details, so only its kind and its places are given.
        places = traceback.extract_tb(error.__traceback__)
        log.debug("scan %s: %s at\n%s", self.name, unforeseen(error), "".join(places.format()).rstrip())
        if isinstance(error, FlowError):
            return first_line(error)
        if isinstance(error, MemoryError):
            return "the server ran out of memory"
        return f"internal error: {unforeseen(error)} at {Path(places[-1].filename).name}:{places[-1].lineno}"
