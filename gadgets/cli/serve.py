"""``flow-serve``."""

import logging
import signal
import sys
import threading
from pathlib import Path
from typing import Any

import click

from flowinfer.gadgets.server.limits import DEFAULT_HOST, DEFAULT_PORT, STATE_VARIABLE, Limits, default_state_folder
from flowinfer.runtime.cli.command_line import POSITIVE, Command

LOG_FORMAT = "%(asctime)s %(message)s"


@click.command(cls=Command, context_settings={"show_default": True})
@click.option(
    "--host",
    metavar="HOST",
    default=DEFAULT_HOST,
    help="MRD has no authentication: listen beyond loopback only on a closed network.",
)
@click.option("--port", default=DEFAULT_PORT, type=click.IntRange(0, 65535), help="0 takes a free one.")
@click.option(
    "--chain",
    "chain_files",
    metavar="FILE.xml",
    multiple=True,
    type=Path,
    help="Install a chain; the first is the default.",
)
@click.option("--settings", "settings_file", metavar="FILE.toml", type=Path, help="A settings file, as for flow-infer.")
@click.option(
    "--state-dir",
    metavar="DIR",
    default=default_state_folder,
    envvar=STATE_VARIABLE,
    type=Path,
    show_default="the user's state folder",
    help="For kept scans and noise.",
)
@click.option("--max-scan-gb", "scan_gb", default=Limits.scan_gb, type=POSITIVE, help="The largest scan that is taken.")
@click.option(
    "--max-connections",
    "connections",
    default=Limits.connections,
    type=click.IntRange(1),
    help="The most peers at once.",
)
@click.option("--idle-seconds", "idle_s", default=Limits.idle_s, type=POSITIVE, help="How long a peer may stay silent.")
@click.option("--keep-gb", default=Limits.keep_gb, type=POSITIVE, help="The cap on kept raw data.")
@click.option(
    "--check", is_flag=True, help="Ask the server at this host and port for its health, and exit 0 if it is well."
)
@click.option("--verbose", is_flag=True, help="Log where an error arose, as for a site's own gadget.")
def main(
    host: str,
    port: int,
    chain_files: tuple[Path, ...],
    settings_file: Path | None,
    state_dir: Path,
    check: bool,
    verbose: bool,
    **limits: Any,
) -> None:
    """Reconstruct scans that a scanner, a client or a Gadgetron sends over MRD v1."""
    if check:
        from flowinfer.gadgets.client import ask_health

        health = ask_health(host, port)
        click.echo(health)
        sys.exit(0 if health.startswith("ok") else 1)

    from flowinfer.gadgets.server.listener import Server
    from flowinfer.gadgets.server.service import Service

    logging.basicConfig(format=LOG_FORMAT)
    log = logging.getLogger("flowinfer")
    log.setLevel(logging.DEBUG if verbose else logging.INFO)
    service = Service(state_dir, chain_files, Limits(**limits), settings_file)
    service.warm()
    # An empty host, as an unset variable gives, would mean every interface.
    with Server(service, host.strip() or DEFAULT_HOST, port) as server:

        def stop(*_: object) -> None:
            signal.signal(signal.SIGINT, signal.SIG_DFL)  # A second Ctrl-C does not wait.
            threading.Thread(target=server.shutdown).start()

        signal.signal(signal.SIGTERM, stop)
        signal.signal(signal.SIGINT, stop)
        log.info(
            "listening on %s:%d; chains: %s; raw data is kept in %s",
            *server.server_address[:2],
            ", ".join(service.chains),
            service.spool.folder,
        )
        server.serve_forever()
        log.info("stopping once running scans have finished")
