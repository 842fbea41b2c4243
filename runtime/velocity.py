"""From phase differences to velocities in patient axes. Nothing about the encoding is ever guessed."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from flowinfer.runtime.errors import FlowError
from flowinfer.runtime.header import Header
from flowinfer.runtime.settings import IMAGE_AXES, PATIENT_AXES, Settings


@dataclass(frozen=True)
class VelocityEncoding:
    """Encoding j + 1 has the phase ``pi v / venc_cm_s[j]`` against encoding 0, with v along ``directions[j]``."""

    directions: tuple[str, ...] = ()
    venc_cm_s: tuple[float, ...] = ()

    def vectors(self, axes: np.ndarray | None) -> np.ndarray:
        """``(D, 3)`` LPS unit vectors, for a slab with the read, phase and slice ``axes (3, 3)``."""
        known = dict(zip(PATIENT_AXES, np.eye(3), strict=True))
        if axes is not None:
            known |= dict(zip(IMAGE_AXES, axes, strict=True))
        if any(name.lstrip("-") not in known for name in self.directions):
            raise FlowError(
                "the readouts state no orientation; give the directions in patient terms: --directions RL,AP,FH"
            )
        vectors = np.reshape([-known[name[1:]] if name[0] == "-" else known[name] for name in self.directions], (-1, 3))
        if len(vectors) == 3 and abs(np.linalg.det(vectors)) < 0.3:
            raise FlowError(
                f"the directions {','.join(self.directions)} lie in one plane; correct them with --directions"
            )
        return vectors

    def decode(self, images: np.ndarray, axes: np.ndarray | None) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Velocity ``(D, T, Z, Y, X)`` in cm/s from ``images (V, T, Z, Y, X)``, the LPS vector of each component
        ``(D, 3)``, and the fastest speed that each can hold ``(D,)``. Three directions give L, P and S.
        """
        vectors = self.vectors(axes)
        to_cm_s = np.diag(np.array(self.venc_cm_s) / np.pi)
        if len(vectors) == 3:
            to_cm_s, vectors = np.linalg.solve(vectors, to_cm_s), np.eye(3)
        velocity = np.empty((len(vectors), *images.shape[1:]), np.float32)
        for frame in range(images.shape[1]):
            phase = np.angle(images[1 : 1 + len(vectors), frame] * images[0, frame].conj())
            velocity[:, frame] = np.tensordot(to_cm_s.astype(np.float32), phase, 1)
        return velocity, vectors, np.pi * np.abs(to_cm_s).sum(1)


def stated_encoding(
    header: Header, settings: Settings, encodings: int, warn: Callable[[str], None]
) -> VelocityEncoding:
    """The encoding of a scan as the settings state it, or else the header."""
    count = encodings - 1
    parameters = header.user_parameters
    if count == 0 and (settings.venc or settings.directions or parameters.get("VENC_0", "").strip("0.")):
        warn("the scan has one encoding (idx.set), so there is no velocity, although a velocity encoding is stated")
    if count == 0 or settings.directions == ():
        return VelocityEncoding()
    # Converters write a VENC of 0 where the scanner states none.
    listed = [parameters.get(f"VENC_{number}", "") for number in range(count)]
    from_header = {
        "venc": listed if all(text.strip("0.") for text in listed) else None,
        "directions": parameters.get("VelocityDirections") or None,
    }
    venc = settings.venc * count if settings.venc and len(settings.venc) == 1 else settings.venc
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
    for option, values in (("venc", venc), ("directions", directions)):
        if len(values) != count:
            raise FlowError(
                f"the scan has a reference and {count} velocity encoding(s), but {len(values)} value(s) are stated "
                f"for {option}; correct it with --{option}"
            )
    return VelocityEncoding(directions, venc)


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
