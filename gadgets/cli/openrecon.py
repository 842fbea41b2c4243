"""What neurodesk/openrecon, the community's packager, expects in a container.

It replaces the container's command with that of python-ismrmrd-server, and checks that each choice of ``config`` is a
module beside that with a function ``process``. ``lay_out`` writes such a folder, whose ``main.py`` runs ``flow-serve``.
"""

import argparse
import logging
from collections.abc import Sequence
from pathlib import Path

from flowinfer.gadgets.cli import serve
from flowinfer.gadgets.server.limits import DEFAULT_HOST, DEFAULT_PORT

MAIN = f"from {__name__} import main\n\nmain()\n"
CONFIG_MODULE = '''"""This only answers the packager's check that the chain exists. main.py runs the chain itself."""


def process(*_):
    raise RuntimeError("start main.py, which is flow-serve")
'''


def lay_out(folder: str) -> None:
    from flowinfer.gadgets.chain_file import installed_chains

    Path(folder).mkdir(parents=True)
    Path(folder, "main.py").write_text(MAIN)
    for name in installed_chains():
        Path(folder, f"{name}.py").write_text(CONFIG_MODULE)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run ``flow-serve`` with python-ismrmrd-server's options. These come as ``-p=9002``, which click cannot read."""
    parser = argparse.ArgumentParser(description="Run flow-serve.")
    parser.add_argument("-H", "--host", default=DEFAULT_HOST)
    parser.add_argument("-p", "--port", default=str(DEFAULT_PORT))
    parser.add_argument("-l", "--logfile", help="Write the log to this file too.")
    parser.add_argument("-v", "--verbose", action="store_true")
    options = parser.parse_args(arguments)
    if options.logfile:
        Path(options.logfile).parent.mkdir(parents=True, exist_ok=True)
        handlers: list[logging.Handler] = [logging.StreamHandler(), logging.FileHandler(options.logfile)]
        logging.basicConfig(format=serve.LOG_FORMAT, handlers=handlers)
    serve.main(["--host", options.host, "--port", options.port, *(["--verbose"] if options.verbose else [])])
