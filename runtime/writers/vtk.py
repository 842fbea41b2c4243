"""A VTK time series for ParaView, in LPS. Lengths are mm, times s and ``velocity`` mm/s, as pathline tracers need."""

import base64
import struct
from pathlib import Path
from xml.etree.ElementTree import Comment, Element, ElementTree, SubElement

import numpy as np

from flowinfer.runtime.data.geometry import voxel_positions_mm
from flowinfer.runtime.data.result import Result
from flowinfer.runtime.writers.identity import signature

MM_PER_CM = 10


def write_vtk(result: Result, folder: Path) -> None:
    """Write structured grids, which state every point: some readers and filters ignore an image's orientation."""
    (folder / "flow-vtk").mkdir()
    shape = result.mask.shape
    # The first axis runs backwards in a left-handed slab, whose cells would otherwise have negative volumes.
    x = slice(None, None, 1 if np.linalg.det(result.affine) > 0 else -1)
    points = voxel_positions_mm(result.affine, shape)
    extent = " ".join(f"0 {size - 1}" for size in shape[::-1])
    series = Element("VTKFile", type="Collection", version="1.0")
    series.append(Comment(signature(result)))
    collection = SubElement(series, "Collection")
    for frame, time_ms in enumerate(result.times_ms):
        root = Element("VTKFile", type="StructuredGrid", version="1.0", byte_order="LittleEndian", header_type="UInt64")
        grid = SubElement(root, "StructuredGrid", WholeExtent=extent)
        is_inferred = np.array([[frame in result.reading.inferred_frames]])
        _add_array(SubElement(grid, "FieldData"), "inferred_frame", is_inferred).set("NumberOfTuples", "1")
        piece = SubElement(grid, "Piece", Extent=extent)
        _add_array(SubElement(piece, "Points"), "points", points[..., x])
        data = SubElement(piece, "PointData", Scalars="magnitude")
        for name, values in _arrays(result, frame).items():
            _add_array(data, name, values[..., x])
        if len(result.velocity) == 3:
            data.set("Vectors", "velocity")
        name = f"flow-vtk/flow_{frame:03}.vts"
        ElementTree(root).write(folder / name, "utf-8", xml_declaration=True)
        SubElement(collection, "DataSet", timestep=str(time_ms / 1000 if result.frame_ms else frame), file=name)
    ElementTree(series).write(folder / "flow.pvd", "utf-8", xml_declaration=True)


def _arrays(result: Result, frame: int) -> dict[str, np.ndarray]:
    """Return a frame's arrays, each ``(components, Z, Y, X)``. Components that were not measured are not made up."""
    arrays = {"magnitude": result.magnitude[None, frame], "mask": result.mask[None]}
    velocity = result.velocity[:, frame]
    if len(velocity) == 3:
        arrays |= {"velocity": MM_PER_CM * velocity, "speed_cm_s": np.linalg.norm(velocity, axis=0, keepdims=True)}
    else:
        for number, name in enumerate(result.component_names()):
            arrays[f"velocity_{number}_{name.replace(' ', '_')}_cm_s"] = velocity[None, number]
    return arrays | {"pcmra": result.pcmra[None]} if len(velocity) else arrays


def _add_array(parent: Element, name: str, values: np.ndarray) -> Element:
    data = np.moveaxis(values, 0, -1).astype("<f4").tobytes()
    array = SubElement(
        parent, "DataArray", type="Float32", Name=name, NumberOfComponents=str(len(values)), format="binary"
    )
    array.text = base64.b64encode(struct.pack("<Q", len(data)) + data).decode()
    return array
