"""What the commands share. Light on imports, so that ``--help`` is quick."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import fields
from typing import Any

import click

from flowinfer.runtime.errors import FlowError, first_line
from flowinfer.runtime.settings import Settings

TRAINING_PACKAGES = {"torch", "onnx", "onnxscript"}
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
        if error.name not in TRAINING_PACKAGES:
            raise
        raise click.ClickException(f"this needs {error.name}: in the checkout, run pip install '.[train]'") from error


class Command(click.Command):
    """Ends on bad input with one line and exit code 1."""

    def invoke(self, ctx: click.Context) -> Any:
        with one_line_errors():
            return super().invoke(ctx)


def setting_options(*, without: str = "") -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Give a command one option for each field of ``Settings``."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        for entry in reversed(fields(Settings)):
            if entry.name != without:
                flag = f"--{entry.name.replace('_', '-')}"
                command = click.option(flag, metavar=entry.metadata["metavar"], help=entry.metadata["help"])(command)
        return command

    return decorate
