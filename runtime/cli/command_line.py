"""What the commands share. Light on imports, so that ``--help`` is quick."""

import signal
import sys
import threading
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from dataclasses import fields
from typing import Any

import click

from flowinfer.runtime.errors import FlowError, first_line
from flowinfer.runtime.settings import Settings

EXTRAS = dict.fromkeys(("torch", "onnx", "onnx_ir", "onnxscript", "skimage", "tensorboard"), "train") | {
    "distributed": "dask"
}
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
            earlier = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
            ctx.call_on_close(lambda: signal.signal(signal.SIGTERM, earlier))
        with one_line_errors():
            return super().invoke(ctx)


def setting_options(*, without: Container[str] = ()) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Give a command one option for each field of ``Settings``."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        for entry in reversed(fields(Settings)):
            if entry.name not in without:
                flag = f"--{entry.name.replace('_', '-')}"
                command = click.option(flag, metavar=entry.metadata["metavar"], help=entry.metadata["help"])(command)
        return command

    return decorate
