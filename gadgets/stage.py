"""The target of Gadgetron's ``<execute type="python" name="flowinfer.gadgets.stage" target="run"/>``."""

import os
from pathlib import Path
from typing import Any

from flowinfer.gadgets.server.limits import STATE_VARIABLE, default_state_folder
from flowinfer.gadgets.server.service import Service
from flowinfer.gadgets.server.session import Session
from flowinfer.runtime.errors import FlowError
from flowinfer.runtime.readers.mrd_messages import Kind, Message

CHAINS_VARIABLE = "FLOWINFER_CHAINS"
SETTINGS_VARIABLE = "FLOWINFER_SETTINGS"


def run(connection: Any) -> None:
    """Serve one scan on a ``gadgetron`` connection.

    Only its socket and handshake are used: its own reader spins for ever when the peer vanishes, and its error path
    looks like success.
    """
    peer = connection.socket.socket
    chain_files = [Path(name) for name in os.environ.get(CHAINS_VARIABLE, "").split(os.pathsep) if name]
    settings_file = Path(name) if (name := os.environ.get(SETTINGS_VARIABLE)) else None
    try:
        service = Service(
            Path(os.environ.get(STATE_VARIABLE) or default_state_folder()), chain_files, None, settings_file
        )
    except FlowError as error:
        peer.sendall(bytes(Message.of_text(Kind.ERROR, str(error))))
        return
    raw = connection.raw_bytes
    Session(
        service, peer, [Message.of_text(Kind.CONFIG_TEXT, raw.config), Message.of_text(Kind.HEADER, raw.header)]
    ).run()
