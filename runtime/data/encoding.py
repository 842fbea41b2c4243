"""How a scan encodes velocity: one matrix for every scheme. Nothing about the encoding is ever guessed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from flowinfer.runtime.data.header import Header
from flowinfer.runtime.errors import FlowError
from flowinfer.runtime.settings import IMAGE_AXES, PATIENT_AXES, Settings

BALANCED_ROWS = np.array([[-1, -1, -1], [1, 1, -1], [1, -1, 1], [-1, 1, 1]])
SCHEME_ROWS = {"balanced": BALANCED_ROWS, "five-point": np.vstack([np.zeros(3), BALANCED_ROWS])}
PARALLEL = 0.9999


@dataclass(frozen=True)
class VelocityEncoding:
    directions: tuple[str, ...] = ()
    venc_cm_s: tuple[float, ...] = ()
    """One for each direction."""
    rad_per_cm_s: np.ndarray = field(default_factory=lambda: np.zeros((0, 3)))
    """``(V - 1, 3)``: this times an LPS velocity is the phase of each encoding against the first."""

    @classmethod
    def of(
        cls,
        directions: tuple[str, ...],
        venc_cm_s: tuple[float, ...],
        axes: np.ndarray | None,
        rows: np.ndarray | None = None,
    ) -> "VelocityEncoding":
        """Encoding k has the phase ``pi sum_j rows[k, j] v_j / venc_j``; by default that is a reference and one
        encoding for each direction. ``axes`` are the slab's, if they are known."""
        vectors = direction_vectors(directions, axes)
        # Directions may repeat, as with dual VENC. Three of which two are the same are a slip.
        distinct = vectors[_first_of_each(vectors)]
        if len(distinct) and (np.linalg.svd(distinct)[1][-1] < 0.2 or (len(vectors) == 3 and len(distinct) == 2)):
            raise FlowError(f"the directions {','.join(directions)} lie in one plane; correct them with --directions")
        sensitivity = np.pi * vectors / np.reshape(venc_cm_s, (-1, 1))
        return cls(directions, venc_cm_s, sensitivity if rows is None else (rows[1:] - rows[0]) @ sensitivity)

    @property
    def components(self) -> np.ndarray:
        """``(D, 3)``, the LPS unit vectors that velocity is given along: L, P and S, or else those measured."""
        rows = self.rad_per_cm_s[_first_of_each(self.rad_per_cm_s)]
        return np.eye(3) if len(rows) >= 3 else rows / np.linalg.norm(rows, axis=1, keepdims=True)

    @property
    def cm_s_per_rad(self) -> np.ndarray:
        """``(D, V - 1)``, from phases to components by least squares."""
        return self.components @ np.linalg.pinv(self.rad_per_cm_s, rcond=1e-4)

    @property
    def range_cm_s(self) -> np.ndarray:
        """``(D,)``, the largest value that phases without wraps give each component."""
        return np.pi * np.abs(self.cm_s_per_rad).sum(1)

    def coarser_rows(self) -> dict[int, tuple[int, float]]:
        """For dual VENC: each row that has a less sensitive one along its direction, that one, and their ratio."""
        rows, found = self.rad_per_cm_s, {}
        for number, row in enumerate(rows):
            for other in np.argsort(-np.linalg.norm(rows, axis=1)).tolist():
                ratio = float(row @ rows[other] / (rows[other] @ rows[other]))
                if abs(_cosines(rows)[number, other]) > PARALLEL and abs(ratio) > 1.01:
                    found[number] = other, ratio
        return found


def _cosines(rows: np.ndarray) -> np.ndarray:
    units = rows / np.linalg.norm(rows, axis=1, keepdims=True)
    return units @ units.T


def _first_of_each(rows: np.ndarray) -> np.ndarray:
    """Which of ``rows (n, 3)`` are not parallel to an earlier one."""
    return ~np.tril(np.abs(_cosines(rows)) > PARALLEL, -1).any(1)


def direction_vectors(names: Sequence[str], axes: np.ndarray | None) -> np.ndarray:
    """``(n, 3)`` LPS unit vectors, for a slab with the read, phase and slice ``axes (3, 3)``."""
    known = dict(zip(PATIENT_AXES, np.eye(3), strict=True))
    if axes is not None:
        known |= dict(zip(IMAGE_AXES, axes, strict=True))
    if any(name.lstrip("-") not in known for name in names):
        raise FlowError(
            "the readouts state no orientation; give the directions in patient terms: --directions RL,AP,FH"
        )
    return np.reshape([-known[name[1:]] if name[0] == "-" else known[name] for name in names], (-1, 3))


def stated_encoding(
    header: Header, settings: Settings, encodings: int, axes: np.ndarray | None, warn: Callable[[str], None]
) -> VelocityEncoding:
    """The encoding of a scan as the settings state it, or else the header."""
    parameters = header.user_parameters
    if encodings == 1 and (settings.venc or settings.directions or parameters.get("VENC_0", "").strip("0.")):
        warn("the scan has one encoding, so there is no velocity, although a velocity encoding is stated")
    if encodings == 1 or settings.directions == ():
        return VelocityEncoding()
    rows = _scheme_rows(settings, encodings)
    count = encodings - 1 if rows is None else 3
    # Converters write a VENC of 0 where the scanner states none.
    listed = [parameters.get(f"VENC_{number}", "") for number in range(count)]
    from_header = {
        "venc": listed if all(text.strip("0.") for text in listed) else None,
        "directions": parameters.get("VelocityDirections") or None,
    }
    venc = settings.venc
    if venc and (len(venc) == 1 or (len(venc), count) == (2, 6)):
        venc = tuple(np.repeat(venc, count // len(venc)).tolist())
    venc = _settle("venc", venc, from_header["venc"], warn)
    directions = _settle("directions", settings.directions, from_header["directions"], warn)

    example = ",".join((IMAGE_AXES * 2)[:count]) if count > 1 else "slice"
    missing = {"VENC": "--venc CM_S"} if venc is None else {}
    missing |= {"the velocity directions": f"--directions {example}"} if directions is None else {}
    if venc is None or directions is None:
        partly = " (VENC_0 covers only the first direction)" if venc is None and listed[0].strip("0.") else ""
        raise FlowError(
            f"the header does not state {' or '.join(missing)} of the {encodings} encodings{partly}; "
            f"add {' '.join(missing.values())}, with your protocol's values"
        )
    if directions == ():
        return VelocityEncoding()
    if (len(directions), count) == (3, 6) and len(set(venc)) > 1:
        directions *= 2
    for option, values in (("venc", venc), ("directions", directions)):
        if len(values) != count:
            other = " or add --scheme five-point" if (encodings, len(values)) == (5, 3) else ""
            raise FlowError(
                f"the scan's {encodings} encodings need {count} value(s) for {option}, but {len(values)} value(s) are "
                f"stated; correct it with --{option}{other}"
            )
    return VelocityEncoding.of(directions, venc, axes, rows)


def _scheme_rows(settings: Settings, encodings: int) -> np.ndarray | None:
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


def _settle(name: str, chosen: tuple | None, in_header: object, warn: Callable[[str], None]) -> tuple | None:
    """The ``chosen`` value of a setting if there is one, else the header's."""
    try:
        stated = getattr(Settings().updated({name: in_header}), name)
    except FlowError as error:
        if chosen is None:
            raise FlowError(f"in the header: {error}. Override it with --{name}") from None
        return chosen
    if chosen is not None and stated is not None and chosen != stated:
        warn(f"{name} is set to {','.join(map(str, chosen))}, but the header states {','.join(map(str, stated))}")
    return stated if chosen is None else chosen
