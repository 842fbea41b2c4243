"""The settings of a reconstruction, defined once for the command line, Python, chain files and scanners."""

import difflib
import math
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from flowinfer.runtime.errors import FlowError, explained, quoted, unknown_name

SHIPPED_MODELS = Path(__file__).parent / "models"
CG_SENSE = "cg-sense"
IMAGE_AXES = ("read", "phase", "slice")
PATIENT_AXES = ("RL", "AP", "FH")
"""Towards the patient's left, back and head: +L, +P, +S."""


def installed_models() -> list[str]:
    return [*sorted(path.stem for path in SHIPPED_MODELS.glob("*.onnx")), CG_SENSE]


def split_list(value: Any) -> list[str]:
    """The items of a list, or of text that is separated by commas, semicolons or spaces."""
    text = ",".join(map(str, value)) if hasattr(value, "__iter__") and not isinstance(value, str) else str(value)
    return re.findall(r"[^\s,;]+", re.sub(r"([+-])\s+", r"\1", text))


def _model(value: Any) -> str:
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
    if items == ["none"]:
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


def _coil_maps(value: Any) -> Any:
    return value if hasattr(value, "shape") else Path(value)


def _about(parse: Callable[[Any], Any], metavar: str, text: str) -> dict[str, Any]:
    return {"parse": parse, "metavar": metavar, "help": text}


@dataclass(frozen=True)
class Settings:
    model: str = field(
        default="default", metadata=_about(_model, "NAME", "default, cg-sense or an .onnx file from flow-export.")
    )
    engine: str = field(
        default="auto", metadata=_about(_one_of("engine", "auto", "cpu", "cuda", "tensorrt"), "NAME", "auto or cpu.")
    )
    venc: tuple[float, ...] | None = field(
        default=None,
        metadata=_about(_venc, "CM_S", "One VENC for all directions, or one each. Default: from the header."),
    )
    directions: tuple[str, ...] | None = field(
        default=None,
        metadata=_about(
            parse_directions,
            "LIST",
            "What encodings 1.. measure, such as read,phase,slice or -slice or RL,AP,FH; "
            "none gives images only. Default: from the header.",
        ),
    )
    coil_maps: Any = field(
        default=None,
        metadata=_about(_coil_maps, "FILE", ".npy, complex (C, Z, Y, X). Default: estimated from the scan."),
    )
    fourier: str = field(
        default="auto",
        metadata=_about(
            _one_of("Fourier convention", "auto", "standard", "mirrored"),
            "NAME",
            "standard or mirrored k-space axes. Default: auto, which is mirrored for Siemens.",
        ),
    )

    @property
    def names_model_file(self) -> bool:
        return self.model.lower().endswith(".onnx")

    def updated(self, values: Mapping[str, Any]) -> "Settings":
        """A copy with ``values`` parsed and set. None stands for a value that was not given."""
        parsers = {entry.name: entry.metadata["parse"] for entry in fields(self)}
        changes = {}
        for name, value in values.items():
            if name not in parsers:
                raise unknown_name("setting", name, parsers)
            if value is not None:
                with explained(f"bad value for {name}", TypeError):
                    changes[name] = parsers[name](value)
        return replace(self, **changes)

    def updated_by_scanner(self, parameters: Mapping[str, Any]) -> "Settings":
        """Like ``updated``, for parameters that travel with a scan. They may name no file, and others' are skipped."""
        stated = {name.lower(): value for name, value in parameters.items() if str(value).strip()}
        if stated.keys() & {"coil_maps", "coilmaps"}:
            raise FlowError("a scan's parameters cannot name a file of coil maps")
        values = {entry.name: stated.get(entry.name) for entry in fields(self)}
        if values["model"] is not None:
            _one_of("model", *installed_models())(values["model"])
        return self.updated(values)

    def as_record(self) -> dict[str, Any]:
        """Plain values to store with a result. Folders are left out, as their names may be a patient's."""
        maps = self.coil_maps
        return vars(self) | {
            "model": Path(self.model).name,
            "coil_maps": None if maps is None else maps.name if isinstance(maps, Path) else "array",
        }


def misspelt_settings(names: Iterable[str]) -> list[str]:
    """A warning for each name that is close to a setting's. Scanners send other parameters too, so none is an error."""
    valid = [entry.name for entry in fields(Settings)]
    return [
        f"the parameter {quoted(name)} was ignored; did you mean '{nearest}'?"
        for name in names
        if name.lower() not in valid
        for nearest in difflib.get_close_matches(name.lower()[:60], valid, n=1, cutoff=0.75)
    ]
