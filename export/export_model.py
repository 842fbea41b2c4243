"""From a checkpoint to a verified ONNX model, and from that to a TensorRT engine."""

import hashlib

import numpy as np

from flowinfer.export.graph import export_graph
from flowinfer.export.half import halve_convolutions
from flowinfer.export.parity import SELF_CHECK_CASE, Difference, case_inputs, case_tile, differences
from flowinfer.runtime.engines import plans
from flowinfer.runtime.engines.base import SELF_CHECK_KEY, SelfCheck, Sizes
from flowinfer.runtime.engines.contract import METADATA_KEY, ModelInfo, images_in
from flowinfer.runtime.engines.cuda import Cuda
from flowinfer.runtime.engines.model import OnnxModel, has_gpu
from flowinfer.runtime.engines.onnx_runtime import CpuEngine
from flowinfer.runtime.engines.profiles import default_profiles
from flowinfer.runtime.engines.tensorrt import TensorRtEngine
from flowinfer.runtime.errors import FlowError
from flowinfer.runtime.solve.learned import run_model
from flowinfer.runtime.solve.preparation import select_encodings
from flowinfer.train.checkpoints.checkpoint import Checkpoint
from flowinfer.train.checkpoints.torch_engine import TorchEngine


def export_model(checkpoint: Checkpoint, *, half: bool = False) -> tuple[bytes, dict[str, Difference]]:
    """Return the ONNX file's bytes and how it differs from PyTorch, or raise ``FlowError`` if that is too much."""
    info = checkpoint.info().model_copy(update={"half_precision": half})
    original = TorchEngine(checkpoint.model)
    check = _self_check(original, info)
    proto = export_graph(checkpoint.model, info.scaling)
    if half:
        halve_convolutions(proto)
    proto.metadata_props.add(key=METADATA_KEY, value=info.model_dump_json())
    proto.metadata_props.add(key=SELF_CHECK_KEY, value=check.as_text())
    graph = proto.SerializeToString()
    found = differences(CpuEngine(graph), original, info)
    for case, difference in found.items():
        if not difference.is_accepted(half):
            remedy = "; leave --half out" if half else ""
            raise FlowError(f"not written: ONNX differs from PyTorch by {difference} in the case '{case}'{remedy}")
    return graph, found


def _self_check(original: TorchEngine, info: ModelInfo) -> SelfCheck:
    """Record what PyTorch makes of a tiny tile, both from its prepared inputs and from its raw samples."""
    inputs = select_encodings(case_inputs(SELF_CHECK_CASE, info), range(min(2, info.max_encodings)))
    tile = case_tile(SELF_CHECK_CASE, info)
    solved = run_model(original, info, [tile])[0].images
    raw = {"samples": tile.samples, "mask": tile.sampling.mask, "maps": tile.maps, "solved": solved}
    return SelfCheck(inputs, np.ascontiguousarray(images_in(original.run(inputs))), raw)


def build_engine(model: OnnxModel, max_sizes: Sizes, *, tf32: bool) -> tuple[bytes, plans.PlanRecord, bool]:
    """Return the plan, its record, and whether it has run: with a GPU it must pass the self-check here."""
    trt = plans.load_library()
    record = plans.PlanRecord(
        model_sha256=hashlib.sha256(model.graph).hexdigest(),
        library=plans.library_name(trt),
        gpu=plans.ANY_GPU if plans.is_portable(trt) else Cuda().name,
        tf32=tf32,
        profiles=default_profiles(model.info, max_sizes),
    )
    plan = plans.build_plan(trt, model.graph, record.profiles, tf32=tf32)
    if has_gpu():
        try:
            model.self_check.require_passed(TensorRtEngine(trt, plan, record, Cuda()), model.info.half_precision)
        except FlowError as error:
            raise FlowError(f"the engine was not written: {error}") from error
    return plan, record, has_gpu()
