"""Run the tutorials' commands and redraw their pictures:  python benchmarks/tutorials.py [NAME...]

The tests run the same commands, through ``run_tutorial``.
"""

import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from PIL import Image

TUTORIALS = Path(__file__).parents[1] / "docs" / "tutorials"
PICTURES = {
    "first-scan": {"sampling": "inspected/sampling.png", "vessel": "flows-vessels/1-result-ascending-aorta.png"},
    "trust-a-protocol": {"yes": "check/vessels/case-1-protocol-1.png", "no": "check/vessels/case-1-protocol-2.png"},
    "fine-tune": {"models": "scores/case-1-R10.png"},
}
"""For each tutorial, the names of its pictures and the files that its commands draw them into."""
LARGEST_PX = (900, 600)
SERVER_PORT = "--port 9002"
TIMEOUT_S = 900
"""A tutorial waits for its server, and would wait for ever for one that has failed to start."""


def code_blocks(name: str, language: str) -> list[str]:
    """Return the tutorial's fenced blocks in this ``language``: ``sh`` for commands, ``text`` for what they print."""
    page = (TUTORIALS / f"{name}.md").read_text("utf-8")
    return re.findall(rf"^```{language}\n(.*?)^```$", page, re.MULTILINE | re.DOTALL)


def run_tutorial(name: str, folder: Path) -> str:
    """Run all of a tutorial's commands in one shell in ``folder``, and return what they print.

    The only change is a free port for the server, as the usual one may belong to a real server.
    """
    script = "".join(code_blocks(name, "sh")).replace(SERVER_PORT, f"--port {_free_port()}")
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    with tempfile.TemporaryFile("w+", encoding="utf-8") as log:
        shell = subprocess.Popen(
            ["bash", "-euc", script], cwd=folder, env=environment, stdout=log, stderr=log, start_new_session=True
        )
        try:
            shell.wait(TIMEOUT_S)
        finally:
            with contextlib.suppress(ProcessLookupError):  # After a failure, the server may still be running.
                os.killpg(shell.pid, signal.SIGKILL)
        log.seek(0)
        printed = log.read()
    if shell.returncode:
        raise RuntimeError(f"a command of the tutorial {name} failed:\n{printed}")
    return printed


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def save_small(drawn: Path, picture: Path) -> None:
    """Save the picture at the size of a page, and with a palette, which makes the file a third as large."""
    image = Image.open(drawn).convert("RGB")
    image.thumbnail(LARGEST_PX, Image.Resampling.LANCZOS)
    image.quantize(method=Image.Quantize.MAXCOVERAGE, kmeans=1, dither=Image.Dither.NONE).save(picture, optimize=True)


def redraw(name: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        print(run_tutorial(name, Path(folder)))
        for label, drawn in PICTURES[name].items():
            picture = TUTORIALS / f"{name}-{label}.png"
            save_small(Path(folder) / drawn, picture)
            print(f"{picture.name}: {picture.stat().st_size / 1000:.0f} kB")


if __name__ == "__main__":
    for tutorial in sys.argv[1:] or PICTURES:
        redraw(tutorial)
