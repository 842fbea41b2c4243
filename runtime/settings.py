"""The settings of a reconstruction, defined once for the command line, Python, chain files and scanners."""

import difflib
import math
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from flowinfer.runtime.data.limits import MAX_FRAMES
from flowinfer.runtime.errors import FlowError, explained, quoted, unknown_name

SHIPPED_MODELS = Path(__file__).parent / "models"
CG_SENSE, LLR, ZERO_FILLED = "cg-sense", "llr", "zero-filled"
ENGINES = ("tensorrt", "cuda", "cpu")
"""The fastest first."""
BACKGROUND_ORDER = 2
IMAGE_AXES = ("read", "phase", "slice")
PATIENT_AXES = ("RL", "AP", "FH")
"""Towards the patient's left, back and head: +L, +P, +S."""


def installed_models() -> list[str]:
    return [*sorted(path.stem for path in SHIPPED_MODELS.glob("*.onnx")), LLR, CG_SENSE, ZERO_FILLED]


def split_list(value: Any) -> list[str]:
    """The items of a list, or of text that is separated by commas, semicolons or spaces."""
    text = ",".join(map(str, value)) if hasattr(value, "__iter__") and not isinstance(value, str) else str(value)
    return re.findall(r"[^\s,;]+", re.sub(r"([+-])\s+", r"\1", text))


def _model(value: Any) -> Any:
    if hasattr(value, "engine"):
        return value
    name = str(value).strip()
    if name.lower() in installed_models():
        return name.lower()
    if name.lower().endswith(".onnx"):
        return name
    raise unknown_name("model", name, installed_models())


def _one_of(kind: str, *valid: str) -> Callable[[Any], str]:
    def parse(value: Any) -> str:
        if (name := str(value).strip().lower()) not in valid:
            raise unknown_name(kind, name, valid)
        return name

    return parse


def _venc(value: Any) -> tuple[float, ...]:
    problem = f"VENC must be positive numbers in cm/s, such as 150 or 150,100,100; got {quoted(value)}"
    try:
        numbers = tuple(float(item) for item in split_list(value))
    except ValueError:
        raise FlowError(problem) from None
    if not numbers or not all(math.isfinite(number) and 0 < number < 1e5 for number in numbers):
        raise FlowError(problem)
    return numbers


def parse_directions(value: Any) -> tuple[str, ...]:
    """Axis names, each with a leading ``-`` or none; ``none`` gives no names."""
    items = [item.lower() for item in split_list(value)]
    if items == ["none"] or value == ():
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
        directions.append("-" * (is_reversed != (item[0] == "-")) + axis)
    return tuple(directions)


def _array_or_file(value: Any) -> Any:
    return value if hasattr(value, "shape") else Path(value)


def _switch(value: Any) -> bool:
    on, off = ("on", "true", "yes", "1"), ("off", "false", "no", "0")
    return _one_of("switch", *on, *off)(value) in on


def _background(value: Any) -> int | str:
    switches = {"on": BACKGROUND_ORDER, "true": BACKGROUND_ORDER, "false": "off"}
    text = _one_of("order of the background fit", "off", *"0123")(switches.get(str(value).strip().lower(), value))
    return text if text == "off" else int(text)


def _number(kind: type, lowest: float, highest: float) -> Callable[[Any], Any]:
    def parse(value: Any) -> Any:
        try:
            number = float(value)
        except ValueError:
            number = math.nan
        if not lowest <= number <= highest or kind(number) != number:
            raise ValueError(f"expected {'a whole' if kind is int else 'a'} number from {lowest} to {highest}")
        return kind(number)

    return parse


def _setting(default: Any, parse: Callable[[Any], Any], metavar: str, text: str) -> Any:
    """With the ``metavar`` FILE it names a file, which a scan's own parameters may not."""
    return field(default=default, metadata={"parse": parse, "metavar": metavar, "help": text})


def _choice(kind: str, text: str, *valid: str) -> Any:
    """The first is the default."""
    return _setting(valid[0], _one_of(kind, *valid), "NAME", f"{text}: {', '.join(valid)}. Default: {valid[0]}.")


@dataclass(frozen=True)
class Settings:
    model: Any = _setting(
        "default",
        _model,
        "NAME",
        "default, clear, flowmodl, jssl, cmag, llr, cg-sense, zero-filled, or an .onnx file from flow-export.",
    )
    engine: str = _choice("engine", "What runs the model", "auto", *ENGINES)
    venc: tuple[float, ...] | None = _setting(
        None, _venc, "CM_S", "One VENC for all directions, or one each. Default: from the header."
    )
    directions: tuple[str, ...] | None = _setting(
        None,
        parse_directions,
        "LIST",
        "What encodings 1.. measure, such as read,phase,slice or -slice or RL,AP,FH; none gives images only. "
        "Default: from the header.",
    )
    scheme: str = _choice("scheme", "How velocity is encoded", "referenced", "balanced", "five-point")
    scheme_scale: float | None = _setting(
        None, _number(float, 0.01, 10), "S", "A balanced row's phase over pi v / VENC, for each direction."
    )
    coil_maps: Any = _setting(
        None, _array_or_file, "FILE", ".npy, complex (C, Z, Y, X). Default: estimated from the scan."
    )
    noise_scan: Path | None = _setting(None, Path, "FILE", "An ISMRMRD file with the noise readouts.")
    fourier: str = _choice(
        "Fourier convention", "The k-space axes; auto is mirrored for Siemens", "auto", "standard", "mirrored"
    )
    encoding_counter: str = _choice("encoding counter", "The counter of velocity encodings", "auto", "set", "contrast")
    repetition_mode: str = _choice(
        "repetition mode", "What repetitions become", "auto", "separate", "average", "frames"
    )
    retro_frames: int | None = _setting(
        None,
        _number(int, 0, MAX_FRAMES),
        "N",
        "Bin the readouts into N frames by time; 0 uses idx.phase. Default: the header's RetroGatedImages.",
    )
    maxwell: bool = _setting(
        True, _switch, "on|off", "Correct Maxwell terms, where the header states them. Default: on."
    )
    background: int | str = _setting(
        BACKGROUND_ORDER, _background, "ORDER", "Of the fit to static tissue: 0 to 3, or off. Default: 2."
    )
    unwrap: bool = _setting(True, _switch, "on|off", "Undo the aliasing of speeds above the VENC. Default: on.")

    @property
    def names_model_file(self) -> bool:
        return isinstance(self.model, str) and self.model.lower().endswith(".onnx")

    def updated(self, values: Mapping[str, Any]) -> "Settings":
        """A copy with ``values`` parsed and set. None stands for a value that was not given."""
        parsers = {entry.name: entry.metadata["parse"] for entry in fields(self)}
        changes = {}
        for name, value in values.items():
            if name not in parsers:
                raise unknown_name("setting", name, parsers)
            if value is not None:
                with explained(f"bad value for {name}", TypeError, ValueError):
                    changes[name] = parsers[name](value)
        return replace(self, **changes)

    def updated_by_scanner(self, parameters: Mapping[str, Any]) -> "Settings":
        """Like ``updated``, for parameters that travel with a scan. They may name no file, and others' are skipped."""
        values = {setting_name(name): value for name, value in parameters.items() if str(value).strip()}
        if named := values.keys() & FILE_SETTINGS:
            raise FlowError(f"a scan's parameters cannot name a file, as {min(named).replace('_', ' ')} would")
        if "model" in values:
            _one_of("model", *installed_models())(values["model"])
        return self.updated({name: value for name, value in values.items() if name in SETTING_NAMES})

    def relative_to(self, folder: Path) -> "Settings":
        """With the files that it names taken from ``folder``."""
        names = [*FILE_SETTINGS, *["model"] * self.names_model_file]
        return self.updated({name: folder / file for name in names if (file := getattr(self, name))})

    def as_record(self) -> dict[str, Any]:
        """Plain values to store with a result. Paths are left out, as they may hold a patient's name."""
        files = {name: None if getattr(self, name) is None else "given" for name in FILE_SETTINGS}
        return vars(self) | files | {"model": Path(getattr(self.model, "name", self.model)).name}


SETTING_NAMES = tuple(entry.name for entry in fields(Settings))
FILE_SETTINGS = tuple(entry.name for entry in fields(Settings) if entry.metadata["metavar"] == "FILE")


def setting_name(written: str) -> str:
    """The setting that a name stands for in any case and without separators, which OpenRecon forbids; else itself."""
    squeezed = re.sub(r"[-_\s]", "", written).lower()
    return next((name for name in SETTING_NAMES if name.replace("_", "") == squeezed), written)


def misspelt_settings(names: Iterable[str]) -> list[str]:
    """A warning for each name that is close to a setting's. Scanners send other parameters too, so none is an error."""
    return [
        f"the parameter {quoted(name)} was ignored; did you mean '{nearest}'?"
        for name in names
        if setting_name(name) not in SETTING_NAMES
        for nearest in difflib.get_close_matches(name.lower()[:60], SETTING_NAMES, n=1, cutoff=0.75)
    ]
