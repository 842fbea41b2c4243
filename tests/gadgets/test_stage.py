"""The Gadgetron stage, with the test playing Gadgetron and the real ``gadgetron`` package as the launcher."""

import io
import os
import socket
import struct
import subprocess
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pytest
from serving import END, read_to_end, text
from support import BIN, as_stream, assert_images_show, decode, with_header

from flowinfer.gadgets.chain_file import SHIPPED_CHAINS
from flowinfer.runtime import reconstruct
from flowinfer.runtime.readers.mrd_messages import CLOSE, Kind, read_messages


def stage_handshake(example):
    """The inner configuration of a shipped Gadgetron chain, which is what Gadgetron sends."""
    external = ElementTree.parse(SHIPPED_CHAINS.parent / "deploy" / example).find("stream/external")
    return external, text(Kind.CONFIG_TEXT, ElementTree.tostring(external.find("configuration")))


@pytest.fixture(params=["connect", "execute"])
def stage(request, server, tmp_path):
    """Plays Gadgetron: sends a stream to the stage, and returns its reply and the folder of kept scans."""
    external, handshake = stage_handshake(f"gadgetron-{request.param}.xml")

    def execute(stream):
        launch = external.find("execute")
        with socket.create_server(("127.0.0.1", 0)) as listener:
            command = [
                BIN / "python",
                "-m",
                "gadgetron",
                str(listener.getsockname()[1]),
                launch.get("name"),
                launch.get("target"),
            ]
            listener.settimeout(90)
            with (
                subprocess.Popen(command, env=os.environ | {"FLOWINFER_STATE_DIR": str(tmp_path)}),
                listener.accept()[0] as child,
            ):
                child.sendall(handshake + stream)
                child.shutdown(socket.SHUT_WR)
                return read_to_end(child), tmp_path / "scans"

    return (
        execute
        if request.param == "execute"
        else lambda stream: (server.exchange(handshake + stream), server.folder / "state" / "scans")
    )


def test_the_stage_returns_images_and_no_text(stage, scan):
    with_warning = replace(scan, parameters={"venc": 100})
    reply, _ = stage(as_stream(with_warning))
    assert b"".join(map(bytes, [*read_messages(io.BytesIO(reply)), CLOSE])) == reply
    images = decode(reply)
    assert all("the header states" in image.meta["ImageComments"][1] for image in images)
    assert_images_show(images, reconstruct(with_warning))


@pytest.mark.parametrize("fault", ["--venc", "cut short"])
def test_the_stage_reports_a_failure_with_id_8(fault, stage, scan, result):
    reply, folder = stage(as_stream(with_header(scan, "VENC", "Other")) if fault == "--venc" else as_stream(scan)[:-1])
    number, length = struct.unpack_from("<HQ", reply)
    assert (number, reply[10 + length :]) == (8, END)
    message = reply[10 : 10 + length].decode()
    assert fault in message
    np.testing.assert_array_equal(reconstruct(folder / message.split()[-1], venc=150).velocity, result.velocity)
