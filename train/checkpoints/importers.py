"""The checkpoints that the papers' own code saves, as ours. Each reproduces that code where it departs from its paper.

Their kernels' axes are named as in ``flowinfer.train.layers.branches``; their "z" is sometimes our X.
"""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from flowinfer.runtime.engines.contract import Coverage, Scaling
from flowinfer.runtime.errors import FlowError
from flowinfer.train.layers.branches import BRANCHES
from flowinfer.train.models.jssl import KNOTS
from flowinfer.train.recipe import Phase, Recipe

State = Mapping[str, Tensor]
Contents = dict[str, Any]

FLOWVN_BRANCHES = ("xyz", "xyt", "yzt", "xzt")
"""FlowVN's and JSSL-VN's names for the branches, in the order of their activations' numbers."""
JSSL_PLANES = 7
"""JSSL-VN runs on every tile of this many readout positions."""


def imported_contents(contents: Mapping[str, Any]) -> Contents:
    """What a checkpoint of ours would hold, given what one of a paper's authors holds."""
    state = next(
        (contents[key] for key in ("state_dict", "regularizer_state", "model_state_dict") if key in contents), contents
    )
    for key, importer in (
        ("network.cell_list.0.conv_kernel_xyz", _variational_network),
        ("branches.xyz.beta", _clear),
        ("cascades.0.lam_raw", _flowmodl),
        ("DataConsistency.mu", _cmag),
    ):
        if key in state:
            return importer(state)
    raise KeyError("its tensors have none of the known names")


def _contents(paper: str, method: str, scaling: Scaling, architecture: dict[str, Any], state: State) -> Contents:
    recipe = Recipe(method=method, architecture=architecture, scaling=scaling, phases=[Phase(steps=1)], learning_rate=1)
    is_2d = method == "cmag"
    coverage = Coverage(
        trained_on=f"unknown: imported from a checkpoint of the {paper} authors' code; the ranges are their paper's",
        min_rate=5 if is_2d else 9,
        max_rate_2d=16 if is_2d else 0,
        max_rate_3d=0 if is_2d else 51,
        min_frames=5,
        min_coverage=0.15,
    )
    return {"recipe": recipe, "step": recipe.steps, "coverage": coverage, "state_dict": state, "progress": {}}


def _under(state: State, prefix: str) -> dict[str, Tensor]:
    """The tensors whose names start with ``prefix``, under the rest of their names."""
    return {key.removeprefix(prefix): values for key, values in state.items() if key.startswith(prefix)}


def _count(state: State, prefix: str) -> int:
    """The length of the list of modules called ``prefix``."""
    return len({key.partition(".")[0] for key in _under(state, prefix)})


def _reordered(kernel: Tensor, theirs: str, ours: str) -> Tensor:
    """A kernel whose last axes are named ``theirs``, with those axes in the order ``ours``."""
    return kernel.permute(0, 1, *(2 + theirs.index(axis) for axis in ours))


def _pair(values: Tensor) -> Tensor:
    return torch.stack([values.real, values.imag])


def _variational_network(state: State) -> Contents:
    is_flowvn = "network.cell_list.0.activation1.interpolator.yk" in state
    filters, _, size, _, _ = state["network.cell_list.0.conv_kernel_xyz"].shape
    conditioned = "network.cell_list.0.lamb_ru" not in state
    weight_name = "lamb_{}_modulation.yK" if conditioned else "lamb_{}"
    stages, ours = _count(state, "network.cell_list."), {}

    def knots(cell: State, number: int) -> Tensor:
        if not is_flowvn:
            return cell[f"activation{number}.interpolator.coeff"].reshape(-1, KNOTS)
        # FlowVN picks a spline by a voxel's place in memory, so training made them all alike. Their mean does not
        # depend on how a scan is cut up.
        table = cell[f"activation{number}.interpolator.yk"]
        return table.mean(1).expand(table.shape[1], -1)

    for stage in range(stages):
        cell, prefix = _under(state, f"network.cell_list.{stage}."), f"stages.{stage}."
        names = [next(name for name in FLOWVN_BRANCHES if set(name) == set(axes)) for axes in BRANCHES]
        for number, (name, axes) in enumerate(zip(names, BRANCHES, strict=True)):
            ours[f"{prefix}kernels.{number}"] = _reordered(cell[f"conv_kernel_{name}"], name, axes)
        ours[f"{prefix}response_knots"] = torch.stack([knots(cell, 1 + FLOWVN_BRANCHES.index(name)) for name in names])
        ours[f"{prefix}residual_knots"] = knots(cell, 5)
        ours[f"{prefix}weight_knots"] = torch.stack([cell[weight_name.format(term)].flatten() for term in ("ru", "du")])
        ours[f"{prefix}momentum"] = cell["alpha"].reshape(())

    architecture: dict[str, Any] = {"stages": stages, "filters": filters, "reach": size // 2}
    architecture["conditioned"] = conditioned
    if is_flowvn:
        return _contents("FlowVN", "jssl", "rms-per-encoding", architecture | {"flowvn": True}, ours)
    if refinement := _under(state, "network.csm_refine."):
        for name, layer in (("first", "c1"), ("last", "c2")):
            ours[f"refinement.{name}"] = _pair(refinement[f"{layer}.weight"].transpose(2, 3))
            ours[f"refinement.{name}_bias"] = _pair(refinement[f"{layer}.bias"]).flatten()
        ours["refinement.threshold"] = refinement["act.bias"][0]
    architecture |= {"window": JSSL_PLANES, "refine_maps": bool(refinement)}
    return _contents("JSSL-VN", "jssl", "winsorised-rms", architecture, ours)


def _clear(state: State) -> Contents:
    ours = {"strength": state["lmbd"].reshape(())}
    # Its names call the axes (X, Y, Z) "xyz", in that order.
    for name in ("xyz", "tyz", "txz", "txy"):
        theirs, axes = _under(state, f"branches.{name}."), next(axes for axes in BRANCHES if set(axes) == set(name))
        layers = ("0.conv.parametrizations.weight.original", "1.conv.weight", "2.conv.weight")
        for number, layer in enumerate(layers):
            ours[f"branches.{axes}.kernels.{number}"] = _pair(_reordered(theirs[f"filters.{layer}"], name, axes))
        ours[f"branches.{axes}.log_beta"] = theirs["beta"].reshape(())
        ours[f"branches.{axes}.scale_knots"] = theirs["scaling.s_at_knots"][0].T
    return _contents("CLEAR", "clear", "rms-per-encoding", {"as_released": True, "iterations": 100}, ours)


def _flowmodl(state: State) -> Contents:
    ours = {key: _reordered(values, "zyx", "xzy") if values.ndim == 5 else values for key, values in state.items()}
    architecture: dict[str, Any] = {"cascades": _count(state, "cascades.")}
    if "cascades.0.denoiser.convs.0.weight" in state:
        architecture |= {"modl": True, "width": len(state["cascades.0.denoiser.convs.0.weight"])}
        ours = {key: values for key, values in ours.items() if key.startswith("cascades.0.")}
        return _contents("FlowMoDL", "flowmodl", "rms", architecture, ours)
    blocks = _count(state, "cascades.0.denoiser.blocks.")
    architecture |= {
        "width": len(state["cascades.0.denoiser.head.weight"]),
        "blocks": blocks,
        # It is not stored. The repository's configuration has one block and 30 steps, the paper's four and 10.
        "cg_steps": 30 if blocks == 1 else 10,
        "conditioned": "cascades.0.lam_mlp.0.weight" in state,
    }
    return _contents("FlowMoDL", "flowmodl", "rms", architecture, ours)


_UNET_NAMES = {
    r"time_embed": "embedding",
    r"input_blocks\.0\.0": "head",
    **{rf"input_blocks\.{number + 1}\.0": f"encoder.{number}" for number in range(5)},
    r"middle_block\.0": "before_attention",
    r"middle_block\.1": "attention",
    r"middle_block\.2": "after_attention",
    **{
        rf"output_blocks\.{block}": f"decoder.{number}"
        for number, block in enumerate(("0.0", "1.0", "1.1", "2.0", "3.0", "3.1", "4.0", "5.0"))
    },
    r"^out\.0": "last_norm",
    r"^out\.2": "tail",
    r"in_layers\.0": "first_norm",
    r"in_layers\.2": "first",
    r"emb_layers\.1": "modulation",
    r"out_layers\.0": "second_norm",
    r"out_layers\.3": "second",
    r"skip_connection": "skip",
    r"proj_out": "projection",
}


def _cmag(state: State) -> Contents:
    ours = {}
    for key, values in _under(state, "Network.").items():
        for pattern, name in _UNET_NAMES.items():
            key = re.sub(pattern, name, key)
        ours[f"network.{key}"] = values
    if ours["network.head.weight"].shape[1] != 2:
        raise FlowError("this is C+Mag's spatiotemporal variant, which is not implemented")
    has_magnitudes = "DataConsistency.eta" in state
    if has_magnitudes:
        steps, unrolls = state["DataConsistency.eta"].shape
    else:  # The baseline stores no count of its steps, nor of unrolls that share one weight. The paper has 10 of each.
        steps, unrolls = 10, len(state["beta"]) if state["beta"].ndim else 10
    for name, key, shape in (
        ("penalties", "DataConsistency.mu", (unrolls,)),
        ("dual_steps", "beta", (unrolls,)),
        ("magnitude_weights", "DataConsistency.lamda", (unrolls,)),
        ("step_lengths", "DataConsistency.eta", (steps, unrolls)),
        ("momenta", "DataConsistency.beta_momentum", (steps, unrolls)),
    ):
        ours[name] = state.get(key, torch.zeros(())).expand(shape).t()
    architecture = {
        "unrolls": unrolls,
        "steps": steps,
        "widths": [len(ours[f"network.encoder.{number}.first.weight"]) for number in (0, 2, 4)],
        "magnitudes": "neighbours" if has_magnitudes else "none",
        "epsilon": 1e-9,
    }
    return _contents("C+Mag", "cmag", "peak", architecture, ours)
