"""What the commands share. Light on imports, so that ``--help`` is quick."""

import signal
import sys
import threading
import warnings
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import click

from flowinfer.runtime.errors import FlowError, first_line
from flowinfer.runtime.settings import FIELDS, SOLVING_SETTINGS

EXTRAS = {
    "distributed": "dask",
    **dict.fromkeys(("torch", "onnx", "onnx_ir", "onnxscript", "skimage", "tensorboard"), "train"),
}
"""Each optional module has the extra that installs it."""
POSITIVE = click.FloatRange(0, 1e9, min_open=True)


@contextmanager
def one_line_errors() -> Iterator[None]:
    try:
        yield
    except (FlowError, OSError) as error:
        raise click.ClickException(first_line(error)) from error
    except MemoryError as error:
        raise click.ClickException("this machine ran out of memory") from error
    except ModuleNotFoundError as error:
        if error.name not in EXTRAS:
            raise
        raise click.ClickException(
            f"this needs {error.name}: in the checkout, run pip install '.[{EXTRAS[error.name]}]'"
        ) from error


class Command(click.Command):
    """Ends on bad input with one line and exit code 1, and on SIGTERM only after removing what was half-written."""

    def invoke(self, ctx: click.Context) -> Any:
        if threading.current_thread() is threading.main_thread():
            # Shells report a process that a signal ended as 128 plus its number.
            earlier = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
            ctx.call_on_close(lambda: signal.signal(signal.SIGTERM, earlier))
        with one_line_errors(), _without_deprecations():
            return super().invoke(ctx)


@contextmanager
def _without_deprecations() -> Iterator[None]:
    """Hide libraries' deprecations from users. A filter cannot, as importing ismrmrd puts its own before it."""
    show = warnings.showwarning

    def show_others(message: Warning | str, category: type[Warning], *place: Any, **keywords: Any) -> None:
        if not issubclass(category, DeprecationWarning):
            show(message, category, *place, **keywords)

    warnings.showwarning = show_others
    try:
        yield
    finally:
        warnings.showwarning = show


def setting_options(*, without: Container[str] = ()) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Give a command one option for each field of ``Settings``."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        for name, entry in reversed(FIELDS.items()):
            if name in without:
                continue
            text = entry.metadata["help"]
            if get_origin(entry.type) is Literal and entry.metadata["metavar"] == "NAME":
                text = f"{text}: {', '.join(get_args(entry.type))}. Default: {entry.default}."
            flag = f"--{name.replace('_', '-')}"
            command = click.option(flag, metavar=entry.metadata["metavar"], help=text)(command)
        return command

    return decorate


def reading_options(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the options that say how a scan is read. Their values are the keywords of ``read_scans``."""
    command = setting_options(without=SOLVING_SETTINGS)(command)
    return click.option("--settings", metavar="FILE.toml", type=Path, help="Saved values of the options below.")(
        command
    )
