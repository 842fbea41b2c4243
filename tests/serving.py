"""A real ``flow-serve`` on loopback, and a peer that writes bytes to it."""

import re
import socket
import subprocess
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from support import BIN, decode

from flowinfer.runtime.readers.mrd_messages import CLOSE, Kind, Message

END = bytes(CLOSE)


def wait_for(condition):
    deadline = time.monotonic() + 90
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return value


def text(kind, content):
    return bytes(Message.of_text(kind, content))


def config(name="flow"):
    return text(Kind.CONFIG_FILE, name)


def error_of(reply):
    (message,) = decode(reply)
    assert message.startswith("ERROR ")
    return message


def read_to_end(connection):
    with connection.makefile("rb") as stream:
        return stream.read()


@dataclass
class RunningServer:
    process: subprocess.Popen
    folder: Path
    port: int

    def connect(self):
        return socket.create_connection(("127.0.0.1", self.port), timeout=90)

    def exchange(self, data):
        with self.connect() as connection:
            connection.sendall(data)
            connection.shutdown(socket.SHUT_WR)
            return read_to_end(connection)

    def kept(self):
        return set((self.folder / "state" / "scans").iterdir())

    def kept_file(self, message):
        return self.folder / "state" / "scans" / re.search(r"\S+\.mrd", message)[0]

    def log(self):
        return (self.folder / "log").read_text()


@contextmanager
def serve(folder, *options, command=None):
    with (folder / "log").open("w") as log:
        command = command or [BIN / "flow-serve", "--port", "0", "--state-dir", folder / "state", *map(str, options)]
        server = RunningServer(subprocess.Popen(command, stderr=log), folder, 0)
    try:
        server.port = int(wait_for(lambda: re.search(r"listening on 127.0.0.1:(\d+)", server.log()))[1])
        yield server
    finally:
        server.process.kill()
        server.process.wait()
