"""The incoming side of a connection: every message is counted and recorded before the chain sees it."""

import contextlib
import re
from collections.abc import Callable, Iterator

import ismrmrd

from flowinfer.gadgets.server.noise_store import MAX_MEASUREMENT_BYTES
from flowinfer.gadgets.server.service import Service
from flowinfer.gadgets.server.spool import Recording
from flowinfer.runtime.data.header import Header
from flowinfer.runtime.data.readouts import NOT_IMAGE_DATA, flag_mask
from flowinfer.runtime.errors import FlowError
from flowinfer.runtime.readers.mrd_messages import TEXT_PREFIX, Kind, Message, StreamError
from flowinfer.runtime.readers.mrd_stream import parameters_in
from flowinfer.runtime.settings.merging import Choices, merge_settings

NOISE = int(flag_mask(ismrmrd.ACQ_IS_NOISE_MEASUREMENT))
NOT_IMAGE = int(flag_mask(*NOT_IMAGE_DATA))
FLAGS_BYTES = slice(2, 10)
"""An acquisition header starts with its version in two bytes, and then its flags in eight."""
COIL_ADJUSTMENT = r"Adj\w*CoilSens\w*"
"""The protocols, such as AdjCoilSens and AdjQuietCoilSens, in which Siemens scanners measure the noise."""


class Inbox:
    def __init__(
        self, service: Service, name: str, source: Iterator[Message], reply: Callable[[Message], None]
    ) -> None:
        self.recording = Recording(service.spool, name)
        self.configuration: Message | None = None
        self.header: Header | None = None
        self.has_begun = False
        """Whether a header or data has come; connections without either are normal."""
        self.image_readouts = 0
        self.noise: list[Message] = []
        self.received_bytes = 0
        self.messages = self._receive(source)
        """These make up the scan, with the stored noise that it names."""
        self._service, self._name, self._reply = service, name, reply
        self._noise_bytes = 0
        self._is_draining = False

    @property
    def is_adjustment(self) -> bool:
        """Whether this is a survey of the coils. Its other lines, of body coil and array mixed, are no scan to keep."""
        protocol = self.header.text("measurementInformation/protocolName") if self.header else ""
        return bool(re.fullmatch(COIL_ADJUSTMENT, protocol, re.IGNORECASE))

    def drain(self) -> None:
        """Record the rest of a scan that the chain has given up on."""
        self._is_draining = True
        self._service.memory.release(self._name)
        for _ in self.messages:
            pass

    def _receive(self, source: Iterator[Message]) -> Iterator[Message]:
        limit_gb = self._service.limits.scan_gb
        before_readouts = True
        for message in source:
            self.received_bytes += len(message.body)
            if self.received_bytes > limit_gb * 1e9:
                raise StreamError(f"the scan is larger than this server's limit of {limit_gb:g} GB (--max-scan-gb)")
            if message.kind is Kind.QUERY:
                correlation = TEXT_PREFIX[Kind.QUERY].unpack_from(message.body)[1]
                self._reply(Message.of_text(Kind.RESPONSE, self._service.health(), correlation))
                continue
            if message.kind in (Kind.CONFIG_FILE, Kind.CONFIG_TEXT):
                self.configuration = message
                continue
            self.has_begun = True
            stored = []
            if message.kind is Kind.HEADER and self.header is None:
                with contextlib.suppress(FlowError):  # The chain reports it, while the data is still recorded.
                    self.header = Header(message.text)
            elif message.kind is Kind.ACQUISITION:
                self._classify(message)
                if before_readouts:
                    stored, before_readouts = self._named_noise(), False
            for each in (*stored, message):
                if _is_worth_recording(each, before_readouts):
                    self.recording.append(each)
                yield each
            if not self._is_draining:
                self._service.memory.hold(self._name, self.received_bytes)

    def _classify(self, readout: Message) -> None:
        flags = int.from_bytes(readout.body[FLAGS_BYTES], "little")
        self.image_readouts += not flags & NOT_IMAGE
        if flags & NOISE and self._noise_bytes + len(readout.body) <= MAX_MEASUREMENT_BYTES:
            self._noise_bytes += len(readout.body)
            self.noise.append(readout)

    def _named_noise(self) -> list[Message]:
        if self.header is None or not (measurement_id := self.header.noise_measurement_id):
            return []
        return self._service.noise.load(measurement_id)


def _is_worth_recording(message: Message, before_readouts: bool) -> bool:
    """Parameters that the server refuses, or that come too late, would make ``flow-infer`` refuse the kept file too."""
    if message.kind is not Kind.TEXT:
        return True
    try:
        merge_settings(Choices(), message=parameters_in(message.text))
    except FlowError:
        return False
    return before_readouts
