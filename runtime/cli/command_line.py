"""What the commands share. Light on imports, so that ``--help`` is quick."""

import atexit
import gc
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
LARGEST_NUMBER = 1e9


class _Positive(click.ParamType):
    """Unlike click's ranges, this refuses NaN, and puts no limits into the help."""

    name = "number"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        number = click.FLOAT.convert(value, param, ctx)
        if not 0 < number <= LARGEST_NUMBER:
            self.fail(f"{value} is not above 0 and at most {LARGEST_NUMBER:g}.", param, ctx)
        return float(number)


POSITIVE = _Positive()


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


@contextmanager
def importing() -> Iterator[None]:
    """Keep the garbage collector off the modules that the block imports. Searching them takes a third of the time."""
    known, was_enabled = len(sys.modules), gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if len(sys.modules) > known:  # Otherwise an earlier scan's garbage would be kept for good.
            gc.freeze()
            atexit.register(gc.freeze)
        if was_enabled:
            gc.enable()


class Command(click.Command):
    """Ends on bad input with one line and exit code 1, and on SIGTERM only after removing what was half-written."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        for parameter in self.params:
            if isinstance(parameter.type, click.IntRange | click.FloatRange):  # Click would say "INTEGER RANGE".
                parameter.metavar = parameter.metavar or (
                    "N" if isinstance(parameter.type, click.IntRange) else "NUMBER"
                )
        click.version_option(package_name="flowinfer")(self)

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
