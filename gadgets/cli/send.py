"""``flow-send``."""

import sys
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import click

from flowinfer.gadgets.server.limits import DEFAULT_HOST, DEFAULT_PORT
from flowinfer.runtime.cli.command_line import Command, setting_options
from flowinfer.runtime.errors import FlowError
from flowinfer.runtime.settings import FILE_SETTINGS, Settings, installed_models, setting_name
from flowinfer.runtime.settings.scanner import require_no_files
from flowinfer.runtime.system.atomic import atomic_path, check_writable


@click.command(cls=Command)
@click.argument("source", metavar="INPUT")
@click.option(
    "-o", "--output", metavar="IMAGES.mrd", required=True, type=Path, help="The returned images, as an MRD stream."
)
@click.option("--host", metavar="HOST", default=DEFAULT_HOST, show_default=True, help="The server's name or address.")
@click.option(
    "--port", default=DEFAULT_PORT, type=click.IntRange(1, 65535), show_default=True, help="The server's port."
)
@click.option("--chain", "chain_name", metavar="NAME", default="flow", show_default=True, help="A chain of the server.")
@click.option("--model", metavar="NAME", help=f"One that the server has installed: {', '.join(installed_models())}.")
@setting_options(without=("model", *FILE_SETTINGS))
@click.option("--overwrite", is_flag=True, help="Replace an existing file.")
def main(source: str, output: Path, host: str, port: int, chain_name: str, overwrite: bool, **settings: Any) -> None:
    """Replay a scan against an MRD server. INPUT is an ISMRMRD or Siemens twix file, or - for standard input."""
    if source != "-" and output.exists() and output.samefile(source):
        raise FlowError("-o names the input itself; choose another file")
    check_writable([output], overwrite=overwrite)
    # What a server would refuse is refused here, before it has to receive and keep the scan.
    chosen = {name: value for name, value in settings.items() if value is not None}
    require_no_files(chosen)
    Settings().updated(chosen)
    from flowinfer.gadgets.client import exchange
    from flowinfer.runtime.readers.mrd_messages import CLOSE, Kind, Message
    from flowinfer.runtime.readers.mrd_stream import messages_from_scan
    from flowinfer.runtime.readers.sources import open_scan

    count = 0
    with (
        open_scan(sys.stdin.buffer if source == "-" else source) as scan,
        atomic_path(output) as partial,
        partial.open("wb") as file,
    ):
        # What is chosen here replaces what the recording states, the chain included.
        replaced = ("config", "customconfig", *chosen)
        recorded = {
            name: value for name, value in scan.parameters.items() if setting_name(name.lower()) not in replaced
        }
        messages = messages_from_scan(replace(scan, parameters=recorded | chosen))
        for reply in exchange(host, port, chain([Message.of_text(Kind.CONFIG_FILE, chain_name)], messages)):
            if reply.kind is Kind.TEXT:
                click.echo(reply.text.decode(errors="replace"), err=True)
            elif reply.kind is Kind.IMAGE:
                file.write(bytes(reply))
                count += 1
        file.write(bytes(CLOSE))
    click.echo(f"{click.format_filename(output)}: {count} images")
