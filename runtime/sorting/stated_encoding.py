"""Fit the stated VENCs and directions to a scan's encodings. Nothing is guessed, and nothing overruled by accident."""

import contextlib
import math
from collections.abc import Callable, Sequence

import numpy as np

from flowinfer.runtime.data.axes import IMAGE_AXES
from flowinfer.runtime.data.encoding import PARALLEL, SCHEME_ROWS, VelocityEncoding, direction_vectors
from flowinfer.runtime.data.header import Header
from flowinfer.runtime.errors import FlowError
from flowinfer.runtime.settings import Origin, Settings, parse_directions, parse_venc
from flowinfer.runtime.settings.merging import parsed_from_header

DUAL_VENC_COUNT = 6
"""A dual-VENC scan measures each of three directions twice."""
SAME_VENC_TOLERANCE = 1e-3
"""Converters pass a VENC through single precision, or round it."""

Warn = Callable[[str], None]


def stated_encoding(
    header: Header, settings: Settings, encodings: int, axes: np.ndarray, warn: Warn
) -> VelocityEncoding:
    """Return the velocity encoding of a scan with these ``axes (3, 3)``, or say in its ``problem`` why there is none.

    The VENCs are kept even then, if they are settled, as training needs no directions.
    """
    if encodings == 1:
        if settings.venc or settings.directions:
            warn("the scan has one encoding, so there is no velocity, although a velocity encoding is stated")
        return VelocityEncoding()
    if settings.directions == ():
        return VelocityEncoding()
    venc: tuple[float, ...] = ()
    try:
        rows = _scheme_rows(settings, encodings)
        count = encodings - 1 if rows is None else 3
        for name in ("venc", "directions"):
            _require_usable_header(header, settings, name)
        venc = _vencs(header, settings, encodings, count, warn)
        if not venc or not settings.directions:
            raise _not_stated(header, encodings, count, has_venc=bool(venc), has_directions=bool(settings.directions))
        directions = _directions(settings.directions, venc, encodings)
        _compare_directions(header, settings, directions, axes, warn)
        return VelocityEncoding.of(directions, venc, axes, rows)
    except FlowError as error:
        return VelocityEncoding(venc_cm_s=venc, problem=str(error))


def _scheme_rows(settings: Settings, encodings: int) -> np.ndarray | None:
    """Return None for a reference and one encoding for each direction."""
    if (rows := SCHEME_ROWS.get(settings.scheme)) is None:
        return None
    if len(rows) != encodings:
        raise FlowError(
            f"the {settings.scheme} scheme has {len(rows)} encodings and the scan {encodings}; check --scheme"
        )
    if settings.scheme_scale is None:
        raise FlowError(
            f"sequences scale the {settings.scheme} scheme differently; add --scheme-scale S, where each direction "
            "adds the phase +-S pi v / VENC (the Wisconsin tools use 0.3536 for balanced and 0.5774 for five-point)"
        )
    return settings.scheme_scale * rows


def _require_usable_header(header: Header, settings: Settings, name: str) -> None:
    if getattr(settings, name) is None:
        try:
            parsed_from_header(header, name)
        except FlowError as error:
            raise FlowError(f"in the header: {error}. Override it with --{name}") from None


def _vencs(header: Header, settings: Settings, encodings: int, count: int, warn: Warn) -> tuple[float, ...]:
    """Return one VENC for each of ``count`` directions, or none if they are not all stated."""
    venc = settings.venc
    if not venc:
        return ()
    if settings.origin("venc") is Origin.HEADER:
        return venc[:count] if len(venc) >= count else ()
    if len(venc) == 1:
        venc *= count
    elif (len(venc), count) == (2, DUAL_VENC_COUNT):
        directions = settings.directions or ()
        if len(directions) == count and directions[:3] != directions[3:]:
            raise FlowError(
                f"it is not clear which of the directions {_listed(directions)} have which of the two VENCs; "
                "give all six with --venc, in the order of the encodings"
            )
        venc = venc[:1] * 3 + venc[1:] * 3
    _require_count("venc", venc, encodings, count)

    in_header = {}
    for number in range(count):
        with contextlib.suppress(FlowError):  # What is not a number contradicts nothing.
            in_header[number] = parse_venc(f"{header.venc_text(number)} cm/s")[0]
    if not all(math.isclose(venc[number], each, rel_tol=SAME_VENC_TOLERANCE) for number, each in in_header.items()):
        _overrule(settings, "venc", venc, list(in_header.values()), warn)
    return venc


def _directions(stated: tuple[str, ...], venc: tuple[float, ...], encodings: int) -> tuple[str, ...]:
    """Return one direction for each VENC. In a dual-VENC scan, three directions stand for both halves."""
    if (len(stated), len(venc)) == (3, DUAL_VENC_COUNT) and len(set(venc)) > 1:
        steps = np.subtract(venc[3:], venc[:3])
        if not ((steps > 0).all() or (steps < 0).all()):
            raise FlowError(
                f"it is not clear which of the VENCs {_listed(venc)} belong to which of the three directions; "
                "give all six with --directions, in the order of the encodings"
            )
        return stated * 2
    _require_count("directions", stated, encodings, len(venc))
    return stated


def _compare_directions(
    header: Header, settings: Settings, directions: tuple[str, ...], axes: np.ndarray, warn: Warn
) -> None:
    """Compare vectors and not names, as ``slice`` and ``FH`` may be the same."""
    try:
        in_header = parsed_from_header(header, "directions")
    except FlowError:  # What names no directions contradicts nothing.
        return
    if in_header is None:
        return
    expanded = in_header * 2 if (len(in_header), len(directions)) == (3, DUAL_VENC_COUNT) else in_header
    if len(expanded) == len(directions):
        cosines = (direction_vectors(expanded, axes) * direction_vectors(directions, axes)).sum(1)
        if (cosines > PARALLEL).all():
            return
    _overrule(settings, "directions", directions, in_header or ("none",), warn)


def _overrule(settings: Settings, name: str, chosen: Sequence[object], in_header: Sequence[object], warn: Warn) -> None:
    """A value that was chosen for this scan wins over its header. One that was saved for many scans does not."""
    origin = settings.origin(name)
    if origin.is_saved:
        raise FlowError(
            f"the {origin} sets {name} to {_listed(chosen)}, but the header states {_listed(in_header)}; correct the "
            f"{origin}, or state what is right for this scan with --{name} or its parameter {name}"
        )
    warn(f"{name} is set to {_listed(chosen)}, but the header states {_listed(in_header)}")


def _require_count(name: str, values: Sequence[object], encodings: int, count: int) -> None:
    if len(values) != count:
        other = " or add --scheme five-point" if (encodings, len(values)) == (5, 3) else ""
        raise FlowError(
            f"the scan's {encodings} encodings need {count} value(s) for {name}, but {len(values)} value(s) are "
            f"stated; correct it with --{name}{other}"
        )


def _not_stated(header: Header, encodings: int, count: int, *, has_venc: bool, has_directions: bool) -> FlowError:
    missing = {}
    if not has_venc:
        missing["VENC"] = "--venc CM_S"
    if not has_directions:
        missing["the velocity directions"] = f"--directions {_example_directions(header, count)}"
    partly = " (VENC_0 covers only the first direction)" if not has_venc and header.venc_text(0) else ""
    return FlowError(
        f"the header does not state {' or '.join(missing)} of the {encodings} encodings{partly}; "
        f"add {' '.join(missing.values())}, with your protocol's values"
    )


def _example_directions(header: Header, count: int) -> str:
    """A converted twix file proposes directions, which the user must confirm by stating them."""
    with contextlib.suppress(FlowError):
        return _listed(parse_directions(header.user_parameters.get("ProposedVelocityDirections", "")))
    return _listed((IMAGE_AXES * 2)[:count]) if count > 1 else "slice"


def _listed(values: Sequence[object]) -> str:
    return ",".join(f"{value:g}" if isinstance(value, float) else str(value) for value in values)
