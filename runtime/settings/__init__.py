"""The settings of a reconstruction, defined once for the command line, Python, files and scanners.

A field of ``Settings`` is all that a new setting needs: its type is its parser, and its text is its help. ``merging``
decides which of several statements wins. This module is light on imports, so that ``--help`` is quick.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from enum import StrEnum
from pathlib import Path
from typing import Any, Literal

from flowinfer.runtime.data.axes import IMAGE_AXES, PATIENT_AXES
from flowinfer.runtime.data.limits import MAX_FRAMES
from flowinfer.runtime.errors import FlowError, quoted, unknown_name

SHIPPED_MODELS = Path(__file__).parents[1] / "models"
CG_SENSE, LLR, ZERO_FILLED = "cg-sense", "llr", "zero-filled"
ENGINES = ("tensorrt", "cuda", "cpu")
"""The fastest engine comes first."""
BACKGROUND_ORDER = 2
CM_S_PER_UNIT = {"cm/s": 1.0, "m/s": 100.0, "mm/s": 0.1}
DOUBTFUL_VENC_UP_TO = 6.0
"""The fastest jets reach 6 m/s, so a VENC up to this number that has no unit may be meant in m/s."""
DOUBTFUL_VENC_FROM = 1000.0
"""No blood flows at 10 m/s, so a VENC from this number on that has no unit may be meant in mm/s."""
MAX_VENC_CM_S = 1e5


class Origin(StrEnum):
    """Where a value was stated. Of two statements, the one that is listed later wins."""

    DEFAULT = "default"
    HEADER = "header"
    SETTINGS_FILE = "settings file"
    CHAIN = "chain"
    PEER = "peer's configuration"
    SCAN = "scan's parameters"
    OPTION = "option"

    @property
    def is_saved(self) -> bool:
        """Whether the value was written down for many scans, and not chosen for this one."""
        return self in (Origin.SETTINGS_FILE, Origin.CHAIN, Origin.PEER)


def installed_models() -> list[str]:
    return [*sorted(path.stem for path in SHIPPED_MODELS.glob("*.onnx")), LLR, CG_SENSE, ZERO_FILLED]


def split_list(value: Any) -> list[str]:
    """Return the items of a list, or of text that is separated by commas, semicolons or spaces."""
    is_list = hasattr(value, "__iter__") and not isinstance(value, str)
    text = ",".join(map(str, value)) if is_list else str(value)
    return re.findall(r"[^\s,;]+", re.sub(r"([+-])\s+", r"\1", text))


def parse_directions(value: Any) -> tuple[str, ...]:
    """Return axis names, each with a leading ``-`` if it is reversed. The word ``none`` gives no names."""
    items = [item.lower() for item in split_list(value)]
    if items == ["none"] or (isinstance(value, tuple) and not value):
        return ()
    if not items:
        raise FlowError("no velocity directions were given; write them like read,phase,slice")
    known = {axis.lower(): (axis, False) for axis in IMAGE_AXES + PATIENT_AXES}
    known |= {axis[::-1].lower(): (axis, True) for axis in PATIENT_AXES}
    directions = []
    for item in items:
        name = item[1:] if item[0] in "+-" else item
        if name not in known:
            raise unknown_name("velocity direction", item, known)
        axis, is_reversed = known[name]
        directions.append(f"-{axis}" if is_reversed != item.startswith("-") else axis)
    return tuple(directions)


def parse_venc(value: Any) -> tuple[float, ...]:
    """Return VENCs in cm/s. A unit may be written, and must be if the number looks as if it were in another."""
    problem = f"VENC must be positive numbers in cm/s, such as 150 or 150,100,100; got {quoted(value)}"
    parts = re.split(r"([cm]?m/s)", " ".join(split_list(value)).lower())
    units = set(parts[1::2])
    if len(units) > 1:
        raise FlowError(f"give every VENC in the same unit; got {quoted(value)}")
    factor = CM_S_PER_UNIT[min(units, default="cm/s")]
    try:
        # Rounding keeps 1.1 m/s from becoming 110.00000000000001 cm/s.
        vencs = tuple(round(factor * float(item), 9) for item in split_list(parts[::2]))
    except ValueError:
        raise FlowError(problem) from None
    if not vencs or not all(0 < venc < MAX_VENC_CM_S for venc in vencs):
        raise FlowError(problem)
    for venc in vencs:
        if not units and not DOUBTFUL_VENC_UP_TO < venc < DOUBTFUL_VENC_FROM:
            unit = "m/s" if venc <= DOUBTFUL_VENC_UP_TO else "mm/s"
            raise FlowError(
                f"a VENC of {venc:g} looks like {unit}, but VENC is in cm/s; write {venc * CM_S_PER_UNIT[unit]:g}, "
                f"or {venc:g}cm/s if you mean that"
            )
    return vencs


def _model(value: Any) -> Any:
    """Accept a loaded model, the name of an installed one, or the path of an ONNX file."""
    if hasattr(value, "engine"):
        return value
    name = str(value).strip()
    if name.lower() in installed_models():
        return name.lower()
    if name.lower().endswith(".onnx"):
        return name
    raise unknown_name("model", name, installed_models())


def _array_or_file(value: Any) -> Any:
    return value if hasattr(value, "shape") else Path(value)


def _word(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _background_order(value: Any) -> int | str:
    """Accept a switch as well as an order, as the other corrections do."""
    word = str(value).strip().lower()
    if word.isdecimal():
        return int(word)
    switches: dict[str, int | str] = {"on": BACKGROUND_ORDER, "true": BACKGROUND_ORDER, "false": "off"}
    return switches.get(word, word)


def _setting(default: Any, metavar: str, text: str, tidy: Callable[[Any], Any] = _word, **bounds: float) -> Any:
    """Declare a setting. ``tidy`` turns what users write into something that pydantic can check against its type.

    With the ``metavar`` FILE it names a file, which a scan's own parameters may not.
    """
    return field(default=default, metadata={"metavar": metavar, "help": text, "tidy": tidy, "bounds": bounds})


@dataclass(frozen=True)
class Settings:
    model: Any = _setting(
        "default",
        "NAME",
        "What reconstructs the images: default, clear, flowmodl, jssl, cmag, llr, cg-sense, zero-filled, or an .onnx "
        "file from flow-export.",
        _model,
    )
    engine: Literal["auto", "tensorrt", "cuda", "cpu"] = _setting("auto", "NAME", "What runs the model")
    venc: tuple[float, ...] | None = _setting(
        None, "CM_S", "One VENC for all directions, or one each. Default: from the header.", parse_venc
    )
    directions: tuple[str, ...] | None = _setting(
        None,
        "LIST",
        "The direction of each velocity encoding after the reference, such as read,phase,slice or -slice or RL,AP,FH. "
        "With none, you get images only. Default: from the header.",
        parse_directions,
    )
    scheme: Literal["referenced", "balanced", "five-point"] = _setting("referenced", "NAME", "How velocity is encoded")
    scheme_scale: float | None = _setting(
        None,
        "S",
        "In a balanced or five-point scheme, each direction adds +/- S pi v / VENC to the phase.",
        ge=0.01,
        le=10,
    )
    coil_maps: Any = _setting(
        None, "FILE", "Sensitivities as complex .npy, (coils, Z, Y, X). Default: estimated.", _array_or_file
    )
    noise_scan: Path | None = _setting(None, "FILE", "An ISMRMRD file with the noise readouts.", Path)
    fourier: Literal["auto", "standard", "mirrored"] = _setting(
        "auto", "NAME", "Whether k-space is mirrored, as auto takes it for Siemens"
    )
    encoding_counter: Literal["auto", "set", "contrast", "segment", "average", "repetition"] = _setting(
        "auto", "NAME", "The ISMRMRD counter that numbers the velocity encodings"
    )
    repetition_mode: Literal["auto", "separate", "average", "frames"] = _setting(
        "auto", "NAME", "What repetitions become"
    )
    retro_frames: int | None = _setting(
        None,
        "N",
        "Bin the readouts into N frames by time; 0 uses idx.phase. Default: the header's RetroGatedImages.",
        ge=0,
        le=MAX_FRAMES,
    )
    tick_ms: float | None = _setting(
        None, "MS", "The unit of the time stamps. Default: 2.5 for Siemens, 1 for Philips.", ge=1e-3, le=10
    )
    breathing: bool = _setting(
        True, "on|off", "Find the breathing, and reconstruct the end of expiration. Default: on."
    )
    maxwell: bool = _setting(True, "on|off", "Correct Maxwell terms, where the header states them. Default: on.")
    background: Literal["off", 0, 1, 2, 3] = _setting(
        BACKGROUND_ORDER,
        "ORDER",
        "The order of the fit to static tissue: 0 to 3, or off. Default: 2.",
        _background_order,
    )
    unwrap: bool = _setting(True, "on|off", "Undo the aliasing of speeds above the VENC. Default: on.")

    origins: Mapping[str, Origin] = field(default_factory=dict, compare=False)
    """This is no setting: it says where each stated value came from."""

    def origin(self, name: str) -> Origin:
        return self.origins.get(name, Origin.DEFAULT)

    def stated(self) -> dict[str, Any]:
        """Return the values that somebody has stated, even where they equal the default."""
        values = {name: getattr(self, name) for name in SETTING_NAMES}
        return {
            name: value for name, value in values.items() if name in self.origins or value is not FIELDS[name].default
        }

    def updated(self, values: Mapping[str, Any], origin: Origin = Origin.OPTION) -> "Settings":
        """Return a copy with ``values`` parsed and set. None stands for a value that was not given."""
        from flowinfer.runtime.settings.parsing import parse_settings

        return self.with_parsed(parse_settings(values), origin)

    def with_parsed(self, values: Mapping[str, Any], origin: Origin) -> "Settings":
        return replace(self, **values, origins={**self.origins, **dict.fromkeys(values, origin)})

    @property
    def names_model_file(self) -> bool:
        return isinstance(self.model, str) and self.model.lower().endswith(".onnx")

    def relative_to(self, folder: Path) -> "Settings":
        """Return a copy in which the files that these settings name are taken from ``folder``."""
        files: dict[str, Any] = {
            name: folder / file for name in FILE_SETTINGS if isinstance(file := getattr(self, name), Path)
        }
        if self.names_model_file:
            files["model"] = str(folder / self.model)
        return replace(self, **files)

    def as_record(self) -> dict[str, Any]:
        """Return plain values to store with a result. Paths are left out, as they may hold a patient's name."""
        record = {name: getattr(self, name) for name in SETTING_NAMES}
        record |= {name: "given" for name in FILE_SETTINGS if record[name] is not None}
        record["model"] = Path(getattr(self.model, "name", self.model)).name
        return {name: list(value) if isinstance(value, tuple) else value for name, value in record.items()}


FIELDS = {entry.name: entry for entry in fields(Settings) if entry.metadata}
SETTING_NAMES = tuple(FIELDS)
FILE_SETTINGS = tuple(name for name, entry in FIELDS.items() if entry.metadata["metavar"] == "FILE")
SOLVING_SETTINGS = ("model", "engine", "maxwell", "background", "unwrap")
"""These have no effect on how a scan is read, so training and scoring do not offer them."""


def setting_name(written: str) -> str:
    """Return the setting that a name stands for, or else the name itself.

    Letter case does not matter, and nor do separators, which OpenRecon forbids.
    """
    squeezed = re.sub(r"[-_\s]", "", written).lower()
    return next((name for name in SETTING_NAMES if name.replace("_", "") == squeezed), written)
