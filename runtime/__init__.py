"""Reconstruction without PyTorch. Names load on first use, which keeps the commands' start quick."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from flowinfer.runtime.chain import reconstruct as reconstruct
    from flowinfer.runtime.chain import reconstruct_all as reconstruct_all
    from flowinfer.runtime.data.geometry import Geometry as Geometry
    from flowinfer.runtime.data.result import Result as Result
    from flowinfer.runtime.errors import FlowError as FlowError
    from flowinfer.runtime.flow.flow_curve import flow_through_mask as flow_through_mask
    from flowinfer.runtime.flow.flow_curve import flow_through_plane as flow_through_plane
    from flowinfer.runtime.flow.flow_curve import vessels_in_mask as vessels_in_mask
    from flowinfer.runtime.flow.quantities import Flow as Flow
    from flowinfer.runtime.flow.quantities import flow_through_region as flow_through_region
    from flowinfer.runtime.flow.vessels import Vessel as Vessel
    from flowinfer.runtime.flow.vessels import find_vessels as find_vessels
    from flowinfer.runtime.readers.arrays import KSpace as KSpace
    from flowinfer.runtime.writers.flow_h5 import read_result as read_result
    from flowinfer.runtime.writers.outputs import write_outputs as write_outputs
    from flowinfer.runtime.writers.patient import with_patient as with_patient

_MODULES = {
    "Flow": "flow.quantities",
    "FlowError": "errors",
    "Geometry": "data.geometry",
    "KSpace": "readers.arrays",
    "Result": "data.result",
    "Vessel": "flow.vessels",
    "find_vessels": "flow.vessels",
    "flow_through_mask": "flow.flow_curve",
    "flow_through_plane": "flow.flow_curve",
    "flow_through_region": "flow.quantities",
    "read_result": "writers.flow_h5",
    "reconstruct": "chain",
    "reconstruct_all": "chain",
    "vessels_in_mask": "flow.flow_curve",
    "with_patient": "writers.patient",
    "write_outputs": "writers.outputs",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
