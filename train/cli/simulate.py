"""``flow-simulate``."""

import math
from pathlib import Path
from typing import Any

import click

from flowinfer.runtime.cli.command_line import POSITIVE, Command
from flowinfer.runtime.data.limits import MAX_COILS, MAX_ENCODINGS, MAX_FRAMES, MAX_MATRIX
from flowinfer.runtime.errors import FlowError, quoted
from flowinfer.runtime.settings import split_list
from flowinfer.runtime.system.atomic import atomic_path, check_writable
from flowinfer.train.simulation.protocol import Pattern, Protocol


@click.command(cls=Command, context_settings={"show_default": True})
@click.option("-o", "--output", metavar="SCAN.h5", required=True, type=Path, help="The truth goes into SCAN.truth.npz.")
@click.option(
    "--matrix", metavar="X,Y,Z", default=",".join(map(str, Protocol.matrix)), help="Z = 1 gives an axial slice."
)
@click.option("--frames", default=Protocol.frames, type=click.IntRange(1, MAX_FRAMES))
@click.option(
    "--encodings", default=Protocol.encodings, type=click.IntRange(1, MAX_ENCODINGS), help="Counting the reference."
)
@click.option("--coils", default=Protocol.coils, type=click.IntRange(1, MAX_COILS))
@click.option("--pattern", default=Protocol.pattern.value, type=click.Choice([pattern.value for pattern in Pattern]))
@click.option(
    "--rate", type=click.FloatRange(1), help="The acceleration R.  [default: 20 in 3D, 6 in 2D, 3 if regular]"
)
@click.option("--venc", "venc_cm_s", metavar="CM_S", default=Protocol.venc_cm_s, type=POSITIVE)
@click.option(
    "--peak", "peak_cm_s", metavar="CM_S", default=Protocol.peak_cm_s, type=click.FloatRange(0), help="Peak speed."
)
@click.option("--offset", "offset_cm_s", metavar="CM_S", default=Protocol.offset_cm_s, help="Eddy-current offset.")
@click.option("--snr", default=Protocol.snr, type=POSITIVE, help="Of blood, at full sampling.")
@click.option("--seed", default=Protocol.seed, type=click.IntRange(0))
@click.option("--overwrite", is_flag=True, help="Replace existing files.")
def main(output: Path, matrix: str, pattern: str, rate: float | None, overwrite: bool, **choices: Any) -> None:
    """Write a simulated scan of an aorta as ISMRMRD, with its true velocities."""
    x, y, z = _parse_matrix(matrix)
    rate = rate or (
        1 if pattern == Pattern.FULL else 3 if pattern == Pattern.REGULAR else 6 if z == 1 else Protocol.rate
    )
    if not all(map(math.isfinite, (rate, *choices.values()))):
        raise FlowError("every number must be finite")
    truth_path = output.with_name(f"{output.stem}.truth.npz")
    check_writable([output, truth_path], overwrite=overwrite)
    from flowinfer.runtime.readers.mrd_hdf5 import write_hdf5
    from flowinfer.train.simulation.aorta_scan import simulate_scan

    scan, truth = simulate_scan(Protocol(matrix=(x, y, z), pattern=Pattern(pattern), rate=rate, **choices))
    with atomic_path(output) as partial_scan, atomic_path(truth_path) as partial_truth:
        write_hdf5(scan, partial_scan)
        truth.save(partial_truth)
    click.echo(f"Wrote {click.format_filename(output)} and {click.format_filename(truth_path)}")


def _parse_matrix(text: str) -> list[int]:
    sizes = [int(item) if item.isdecimal() else 0 for item in split_list(text.lower().replace("x", ","))]
    if len(sizes) != 3 or not all(0 < size <= limit for size, limit in zip(sizes, MAX_MATRIX, strict=True)):
        raise FlowError(f"--matrix takes three sizes up to {MAX_MATRIX}, such as 64,64,20; got {quoted(text)}")
    return sizes
