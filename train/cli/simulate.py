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
from flowinfer.train.simulation.protocol import Orientation, Pattern, Protocol

FREE_RUNNING = "free-running"
RATE_IN_2D, RATE_IF_REGULAR = 6, 3
REGURGITATION_RANGE = (0.05, 0.9)
"""A tight valve lets 3% run back already."""
FOLD_SHARE = click.FloatRange(0, 0.5)


def _frames(text: str) -> tuple[int, ...]:
    if not all(item.isdecimal() for item in split_list(text)):
        raise ValueError("expected frames counted from 0, such as 7,15")
    return tuple(map(int, split_list(text)))


@click.command(cls=Command, context_settings={"show_default": True})
@click.option(
    "-o",
    "--output",
    metavar="SCAN.h5",
    required=True,
    type=Path,
    help="The scan. Its truth goes into SCAN.truth.npz, and its flow numbers into SCAN.truth.csv.",
)
@click.option(
    "--matrix", metavar="X,Y,Z", default=",".join(map(str, Protocol.matrix)), help="Z = 1 gives an axial slice."
)
@click.option(
    "--orientation",
    type=click.Choice([each.value for each in Orientation]),
    help="How a slab lies.  [default: sagittal]",
)
@click.option("--frames", default=Protocol.frames, type=click.IntRange(1, MAX_FRAMES), help="Frames in a heartbeat.")
@click.option(
    "--encodings",
    default=Protocol.encodings,
    type=click.IntRange(1, MAX_ENCODINGS),
    help="Velocity encodings, with the reference counted.",
)
@click.option("--coils", default=Protocol.coils, type=click.IntRange(1, MAX_COILS), help="Receive coils.")
@click.option(
    "--pattern",
    type=click.Choice([*(pattern.value for pattern in Pattern), FREE_RUNNING]),
    help="How k-space is sampled.  [default: kt-gaussian, or free-running with --breathing]",
)
@click.option(
    "--rate", type=click.FloatRange(1), help="The acceleration R.  [default: 20 in 3D, 6 in 2D, 3 if regular]"
)
@click.option("--venc", "venc_cm_s", metavar="CM_S", default=Protocol.venc_cm_s, type=POSITIVE, help="The VENC.")
@click.option(
    "--peak", "peak_cm_s", metavar="CM_S", default=Protocol.peak_cm_s, type=click.FloatRange(0), help="Peak speed."
)
@click.option(
    "--regurgitation",
    "regurgitant_fraction",
    metavar="FRACTION",
    default=0.0,
    help="This share of the forward volume runs back: 0.05 to 0.9, or 0 for a tight valve.",
)
@click.option("--offset", "offset_cm_s", metavar="CM_S", default=Protocol.offset_cm_s, help="Eddy-current offset.")
@click.option("--snr", default=Protocol.snr, type=POSITIVE, help="The SNR that blood would have at full sampling.")
@click.option(
    "--fold-y", metavar="SHARE", default=0.0, type=FOLD_SHARE, help="Cut this share off the view; it wraps in."
)
@click.option("--fold-z", metavar="SHARE", default=0.0, type=FOLD_SHARE, help="The same through the slab.")
@click.option(
    "--breathing",
    "breathing_mm",
    metavar="MM",
    default=0.0,
    type=click.FloatRange(0, 40),
    help="The diaphragm moves this far.",
)
@click.option("--spikes", metavar="N", default=0, type=click.IntRange(0), help="This many readouts get a spike.")
@click.option(
    "--thin-frames", metavar="LIST", type=_frames, help="These frames, from 0, keep a quarter of their readouts."
)
@click.option("--empty-frames", metavar="LIST", type=_frames, help="These frames, from 0, get no readouts.")
@click.option(
    "--seed", default=Protocol.seed, type=click.IntRange(0), help="The random seed of the pattern, coils and noise."
)
@click.option("--overwrite", is_flag=True, help="Replace existing files.")
def main(output: Path, overwrite: bool, **choices: Any) -> None:
    """Write a simulated scan of an aorta as ISMRMRD, with its true velocities and flow numbers."""
    protocol = _protocol(**{name: value for name, value in choices.items() if value is not None})
    truth_path, flows_path = (output.with_name(f"{output.stem}.truth.{ending}") for ending in ("npz", "csv"))
    check_writable([output, truth_path, flows_path], overwrite=overwrite)
    from flowinfer.runtime.readers.mrd_hdf5 import write_hdf5
    from flowinfer.train.simulation.aorta_scan import simulate_scan
    from flowinfer.train.simulation.true_flow import write_true_flows

    scan, truth = simulate_scan(protocol)
    with (
        atomic_path(output) as partial_scan,
        atomic_path(truth_path) as partial_truth,
        atomic_path(flows_path) as partial_flows,
    ):
        write_hdf5(scan, partial_scan)
        truth.save(partial_truth)
        write_true_flows(protocol, partial_flows)
    click.echo("Wrote {}, {} and {}".format(*map(click.format_filename, (output, truth_path, flows_path))))


def _protocol(matrix: str, pattern: str = "", orientation: str = "", **choices: Any) -> Protocol:
    """Return the protocol that the given options ask for, or refuse those that contradict each other."""
    x, y, z = _parse_matrix(matrix)
    if not all(math.isfinite(value) for value in choices.values() if isinstance(value, float)):
        raise FlowError("every number must be finite")
    if choices["breathing_mm"] and pattern not in ("", FREE_RUNNING):
        raise FlowError(f"--breathing needs the time stamps of --pattern {FREE_RUNNING}; leave --pattern out")
    if z == 1 and (choices["fold_z"] or orientation not in ("", Orientation.AXIAL)):
        raise FlowError("with Z = 1 the scan is an axial slice; leave --fold-z and --orientation out")
    lowest, highest = REGURGITATION_RANGE
    if (fraction := choices["regurgitant_fraction"]) and not lowest <= fraction <= highest:
        raise FlowError(f"--regurgitation takes a fraction from {lowest} to {highest}, such as 0.3; got {fraction:g}")
    rates = {Pattern.FULL.value: 1, Pattern.REGULAR.value: RATE_IF_REGULAR}
    choices.setdefault("rate", rates.get(pattern, RATE_IN_2D if z == 1 else Protocol.rate))
    protocol = Protocol(
        matrix=(x, y, z),
        pattern=Protocol.pattern if pattern in ("", FREE_RUNNING) else Pattern(pattern),
        free_running=pattern == FREE_RUNNING,
        orientation=Orientation(orientation) if orientation else None,
        **choices,
    )
    if max(protocol.thin_frames + protocol.empty_frames, default=0) >= protocol.frames:
        raise FlowError(f"frames are counted from 0, so the last is {protocol.frames - 1}")
    if len(set(protocol.empty_frames)) == protocol.frames:
        raise FlowError("--empty-frames leaves no frame with readouts")
    return protocol


def _parse_matrix(text: str) -> list[int]:
    sizes = [int(item) if item.isdecimal() else 0 for item in split_list(text.lower().replace("x", ","))]
    if len(sizes) != 3 or not all(0 < size <= limit for size, limit in zip(sizes, MAX_MATRIX, strict=True)):
        raise FlowError(f"--matrix takes three sizes up to {MAX_MATRIX}, such as 64,64,20; got {quoted(text)}")
    return sizes
