"""What each paper claims, as pairs of small models that ``paper_claims.py`` trains and scores.

The models have the papers' own architectures, scalings and losses at a reduced size, and none of the shipped weights'
additions. Each published figure is from the paper, or from its repository, on the authors' real scans.
"""

from dataclasses import dataclass, replace
from typing import Any

from flowinfer.train.recipe import Phase, Recipe, load_recipe
from flowinfer.train.simulation.protocol import Pattern, Protocol

SLAB = Protocol(matrix=(6, 64, 20), frames=12, pattern=Pattern.FULL, rate=1)
SLICE = Protocol(matrix=(64, 96, 1), frames=24, encodings=2, pattern=Pattern.FULL, rate=1)
OTHER_SITE = replace(SLAB, snr=8, coils=6)
"""Its scans are noisier than the labelled ones, and have fewer coils."""
RATES = (10, 30, 50)
LABELLED, UNLABELLED = "labelled", "unlabelled"
"""These name folders of a few simulated scans: full ones like ``SLAB``, and undersampled ones of the other site."""

VOLUMES = Phase(
    steps=1,
    voxel_frames=16000,
    readout=3,
    frames=12,
    crop=(14, 32),
    pattern=Pattern.KT_GAUSSIAN,
    rates=list(RATES),
    share_2d=0,
    share_estimated_maps=0,
    share_troubled=0,
)
SLICES = Phase(
    steps=1,
    voxel_frames=19200,
    frames=24,
    pattern=Pattern.INTERLEAVED,
    rates=[8],
    share_2d=1,
    share_estimated_maps=0,
    share_troubled=0,
)


@dataclass(frozen=True)
class Trial:
    """The scans that a pair is scored on, and the score. It is averaged over the ``rates``."""

    protocol: Protocol
    rates: tuple[int, ...]
    pattern: Pattern = Pattern.KT_GAUSSIAN
    score: str = "RelErr"


@dataclass(frozen=True)
class Claim:
    """The model ``ours`` should beat ``other``. Both are keys of ``MODELS``, or methods that need no training."""

    paper: str
    ours: str
    other: str
    trial: Trial
    published: tuple[float, float] | None = None
    """These are the paper's scores for the two, where we have them."""


def _small(name: str, phase: Phase, learning_rate: float, **keys: Any) -> Recipe:
    """Return a paper's recipe with simulated tiles, and with an optimiser that suits a short run."""
    short_run = {"matrix_learning_rate": 1e-2, "schedule": "linear", "warm_up_steps": 20, "clip": True}
    data = {"data": ["simulator"], "validation_examples": 0}
    return load_recipe(name, phases=[phase], learning_rate=learning_rate, **short_run | data | keys)


def _with(recipe: Recipe, **architecture: Any) -> Recipe:
    return recipe.model_copy(update={"architecture": recipe.architecture | architecture})


_ONE_ENCODING = VOLUMES.model_copy(update={"one_encoding": True})
_SMALL_VN = {"stages": 6, "filters": 4, "reach": 1, "rate_knots": 3, "smooth_start": True}
_clear = _small("clear-paper", _ONE_ENCODING, 3e-2, architecture={"iterations": 24, "training_iterations": 24})
_flowmodl = _small(
    "flowmodl-paper",
    VOLUMES,
    3e-3,
    architecture={"cascades": 6, "width": 16, "blocks": 1, "cg_steps": 2, "mixed_precision": True},
    loss={"velocity_from_step": 24, "angle_from_step": 72, "ramp_steps": 48},
)
_jssl = _small(
    "jssl-paper",
    VOLUMES,
    2e-3,
    architecture=_SMALL_VN,
    data=[LABELLED],
    self_supervised_data=[UNLABELLED],
    loss={"angle_ramp_steps": 75},
    max_loss=None,
)
_cmag = _small(
    "cmag-paper",
    SLICES,
    4e-3,
    architecture={"unrolls": 6, "steps": 4, "widths": [8, 16, 16], "baseline_by_cg": False},
    loss={"frame_step": 6},
)

MODELS = {
    "clear": _clear,
    **{f"clear-{rate}": _clear.with_rates([rate]) for rate in RATES},
    "flowvn-one-encoding": _small("flowvn-paper", _ONE_ENCODING, 2e-3, architecture=_SMALL_VN | {"flowvn": True}),
    "flowmodl": _flowmodl,
    "flowmodl-unconditioned": _with(_flowmodl, conditioned=False),
    "flowmodl-image-loss": _flowmodl.model_copy(update={"loss": {"velocity": 0, "relative": 0, "angle": 0}}),
    "modl": _with(_flowmodl, modl=True),
    "flowvn": _small("flowvn-paper", VOLUMES, 2e-3, architecture=_SMALL_VN | {"flowvn": True}),
    "jssl": _jssl,
    "jssl-supervised": _jssl.model_copy(update={"self_supervised_data": []}),
    "jssl-unconditioned": _with(_jssl, conditioned=False),
    "jssl-no-momentum": _with(_jssl, momentum=False),
    "jssl-fixed-maps": _with(_jssl, refine_maps=False),
    "cmag": _cmag,
    "cmag-no-magnitude": _with(_cmag, magnitudes="none"),
    **{f"cmag-{name}": _with(_cmag, smoothing=name) for name in ("smooth-l1", "log-exp", "pseudo-huber")},
    "cmag-polyak": _with(_cmag, momentum="polyak"),
    "cmag-no-momentum": _with(_cmag, momentum="none"),
    "cmag-adam": _with(_cmag, momentum="adam"),
    "cmag-vsqp": _with(_cmag, splitting="vsqp"),
    "cmag-pgd": _with(_cmag, splitting="pgd"),
    "cmag-pgd-one-step": _with(_cmag, splitting="pgd", steps=1),
}

_AORTA, _OTHER_SITE = Trial(SLAB, RATES), Trial(OTHER_SITE, RATES)
_SLICE = Trial(SLICE, (8,), Pattern.INTERLEAVED, "PSNR")
_CMAG_PSNR = 37.55
_CMAG_ABLATIONS = {
    "smooth-l1": 35.60,
    "log-exp": 34.18,
    "pseudo-huber": 32.92,
    "polyak": 37.30,
    "no-momentum": 36.13,
    "adam": 32.79,
    "vsqp": 35.93,
    "pgd": 33.20,
}

CLAIMS = [
    Claim("clear", "clear", "llr", _AORTA, (0.396, 0.583)),
    Claim("clear", "clear", "flowvn-one-encoding", _AORTA, (0.396, 0.526)),
    *(Claim("clear", "clear", f"clear-{rate}", Trial(SLAB, (rate,))) for rate in RATES),
    Claim("flowmodl", "flowmodl", "modl", _AORTA, (0.266, 0.741)),
    Claim("flowmodl", "flowmodl", "flowvn", _AORTA, (0.266, 2.167)),
    Claim("flowmodl", "flowmodl", "cg-sense", _AORTA, (0.266, 0.709)),
    Claim("flowmodl", "flowmodl", "flowmodl-unconditioned", _AORTA),
    Claim("flowmodl", "flowmodl", "flowmodl-image-loss", _AORTA),
    Claim("jssl", "jssl", "jssl-supervised", _OTHER_SITE, (0.467, 0.488)),
    *(Claim("jssl", "jssl", f"jssl-{name}", _OTHER_SITE) for name in ("unconditioned", "no-momentum", "fixed-maps")),
    Claim("cmag", "cmag", "cmag-no-magnitude", _SLICE, (32.12, 24.21)),
    *(Claim("cmag", "cmag", f"cmag-{name}", _SLICE, (_CMAG_PSNR, psnr)) for name, psnr in _CMAG_ABLATIONS.items()),
    Claim("cmag", "cmag-pgd", "cmag-pgd-one-step", _SLICE, (33.20, 26.40)),
]
