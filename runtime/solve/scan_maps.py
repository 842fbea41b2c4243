"""Coil maps that are smooth over the whole scan, and reach past its edges to the body that folds over.

k-t patterns have no calibration block, and even pooled over all frames the centre of k-space has holes. So image and
maps are fitted in turn to the acquired points, as in JSENSE (Ying and Sheng, MRM 2007).

A voxel that holds both chest wall and back fits no smooth map. So the fit grows from the middle outwards, and leaves
such voxels out. What the maps cannot explain there goes to a second set, as in ESPIRiT (Uecker et al., MRM 2014).
That set lies in margins beyond the field of view, which the forward model folds in.
"""

import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import scipy.ndimage

from flowinfer.runtime.data.fourier import TINY
from flowinfer.runtime.data.sampling import Sampling
from flowinfer.runtime.solve.calibration import blurred, scaled_centre, spread_planes
from flowinfer.runtime.solve.sense import Sense, normalise_maps
from flowinfer.runtime.solve.smooth_fields import FieldFit, SmoothField
from flowinfer.runtime.solve.static import brightness
from flowinfer.runtime.solve.wide_maps import MARGINS, MIN_BELIEF, NO_MARGINS, ScanMaps, grid_of, view_of


class Round(NamedTuple):
    reach: float
    """Voxels count up to this far from the middle along Y, in fields of view."""
    outlier: float
    """A voxel is left out if the maps so far miss this share of the energy round it."""
    roughness: float


PLAIN_ROUNDS = tuple(Round(1, math.inf, roughness) for roughness in (3e-3, 3e-4, 1e-4, 5e-5, 3e-5, 2e-5))
UNFOLDING_ROUNDS = (
    Round(0.2, math.inf, 1e-2),
    Round(0.28, 0.15, 3e-3),
    Round(0.36, 0.15, 1e-3),
    Round(0.45, 0.15, 5e-4),
    Round(0.6, 0.18, 2e-4),
    Round(0.6, 0.22, 1e-4),
    Round(0.6, 0.25, 4e-5),
)
"""The first round of each fits blurred coil images, and the later ones fit k-space."""
POLISHING_ROUGHNESS = (5e-5, 5e-5, 3e-5)
BAND_3D = (20, 40, 14)
BAND_2D = (1, 64, 64)
"""The most partitions, lines and readout positions that are fitted."""
TERMS_3D = (8, 12, 7)
TERMS_2D = (1, 12, 12)
TERMS_BEYOND = (6, 10, 6)
SPAN = 1.25
MIN_COILS_TO_UNFOLD = 3
IMAGE_STEPS = 3
"""With more, the margins take over what the first maps fit poorly, and the fit drifts."""
MAP_STEPS = 3
IMAGE_DAMPING = 1e-3
FAINT = 0.1
"""Signal beyond the edges is half believed if it has this share of the tissue's magnitude, and stands out of noise."""
NOISE_RATIO = 8
USUAL_RATIO = 3
"""While the maps fit poorly everywhere, only a voxel that fits this many times worse than usual is left out."""
UNFOLDING_GAIN = 0.75
"""Fold-over is taken as real if it leaves less than this share of what is unexplained without it."""


def fit_scan_maps(samples: np.ndarray, sampling: Sampling) -> ScanMaps:
    """Fit maps to ``samples (N, C, X)``, with fold-over if that explains them clearly better than without."""
    centre = _Centre(samples, sampling)
    if samples.shape[1] < MIN_COILS_TO_UNFOLD:
        return centre.fit_plain()[0]
    with ThreadPoolExecutor(1) as pool:
        plain_fit = pool.submit(centre.fit_plain)
        unfolding, image, left = centre.fit_unfolding()
    plain, plain_left = plain_fit.result()
    return centre.polish(unfolding, image) if left < UNFOLDING_GAIN * plain_left else plain


class _Centre:
    """The pooled centre of k-space at some readout positions, and the fits to it."""

    def __init__(self, samples: np.ndarray, sampling: Sampling) -> None:
        self._shape = (*sampling.shape[2:], samples.shape[2])
        is_2d = self._shape[0] == 1
        self._band = np.minimum(self._shape, BAND_2D if is_2d else BAND_3D).tolist()
        self._terms = TERMS_2D if is_2d else TERMS_3D
        self._planes = spread_planes(self._shape[2], self._band[2])
        self._kspace, self._weights = scaled_centre(samples[..., self._planes], sampling, self._band[:2])
        self._without_maps = Sense(np.ones((samples.shape[1], *self._band), np.complex64))
        self.grid = self._grid(NO_MARGINS)

    def fit_plain(self) -> tuple[ScanMaps, float]:
        """Return maps without fold-over, and the energy that they leave unexplained."""
        within, image = self._first_fit(PLAIN_ROUNDS[0]), np.zeros(self._band, np.complex64)
        for rule in PLAIN_ROUNDS[1:]:
            maps = within.unit_on(self.grid)
            image, _, left = self._solve(maps, image)
            within = self._refit(self._kspace, maps, image, rule.roughness) if image.any() else within
        return ScanMaps(within, None, np.zeros(image.shape, np.float32), self.grid, self._shape), _energy(left).sum()

    def fit_unfolding(self) -> tuple[ScanMaps, np.ndarray, float]:
        """Return maps with fold-over, their image, and the energy that they leave unexplained."""
        within, wide = self._first_fit(UNFOLDING_ROUNDS[0]), self._grid(MARGINS)
        view, belief = view_of(wide, self._band), np.full([len(along) for along in wide], 0.5, np.float32)

        def fit_beyond(weighted: np.ndarray, weights: np.ndarray) -> SmoothField:
            span = [SPAN + 2 * margin for margin in MARGINS]
            return FieldFit(weights, wide, terms=TERMS_BEYOND, span=span, roughness=1e-5).solve(weighted)

        # The maps near each edge are the first guess for what lies beyond it.
        beyond = fit_beyond(within.unit_on([along.clip(-0.4, 0.4) for along in wide]), np.ones_like(belief))
        image = np.zeros(belief.shape, np.complex64)
        for rule in UNFOLDING_ROUNDS[1:]:
            maps = beyond.unit_on(wide)
            maps[:, *view], belief[view] = within.unit_on(self.grid), 1
            image, predicted, left = self._solve(maps * belief, image / belief.clip(0.1))
            image = image * belief
            within = self._fit(self._without_maps.coil_images(predicted) + left[:, *view], maps[:, *view], rule)

            faint = (FAINT * brightness(image[view])) ** 2 + TINY
            folded = image.copy()
            folded[view] = 0
            energy = np.square(np.abs(folded))
            # Where there is no body, the maps stay as they are.
            beyond = fit_beyond(maps * (energy + faint) + left * folded.conj(), energy + faint)
            near, noise = _smoothed(energy), np.median(np.square(np.abs(left[:, *view])).mean(0))
            belief = near / (near + faint + NOISE_RATIO * noise)
        belief[view] = 0
        return ScanMaps(within, beyond, belief, wide, self._shape), image, _energy(left[:, *view]).sum()

    def polish(self, fitted: ScanMaps, image: np.ndarray) -> ScanMaps:
        """Refit the maps of the field of view to all of it, now that the folded body can be taken out of k-space."""
        assert fitted.beyond is not None
        within, maps, view = fitted.within, fitted.beyond.unit_on(fitted.grid), view_of(fitted.grid, self._band)
        belief = fitted.belief * (fitted.belief > MIN_BELIEF)
        folding = Sense(maps * belief, self._band[:2])
        belief[view] = 1
        image = image / belief.clip(MIN_BELIEF)
        for roughness in POLISHING_ROUGHNESS:
            maps[:, *view] = within.unit_on(self.grid)
            image = self._solve(maps * belief, image)[0]
            within = self._refit(self._kspace - folding.expand(image), maps[:, *view], image[view], roughness)
        return replace(fitted, within=within)

    def _grid(self, margins: Sequence[float]) -> list[np.ndarray]:
        return grid_of((*self._band[:2], self._shape[2]), margins, self._planes)

    def _solve(self, maps: np.ndarray, start: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return a better image, its k-space, and the coil images of what it leaves unexplained."""
        sense, weights = Sense(maps, self._band[:2]), self._weights[..., None, None]
        back_projection = sense.combine(self._kspace * weights)
        image = sense.solve(back_projection, self._weights, start=start, damping=IMAGE_DAMPING, steps=IMAGE_STEPS)
        predicted = sense.expand(image)
        # The root evens out the weights, so that rarely acquired points move the maps too.
        return image, predicted, sense.coil_images((self._kspace - predicted) * weights**0.25)

    def _first_fit(self, rule: Round) -> SmoothField:
        # The tiny constant gives an empty scan flat maps.
        coil_images = self._without_maps.coil_images(blurred(self._kspace)) + 1e-9
        return self._fit(coil_images, normalise_maps(coil_images)[0], rule)

    def _fit(self, coil_images: np.ndarray, maps: np.ndarray, rule: Round) -> SmoothField:
        """Fit new maps to ``coil_images``, in which voxels count by how well the last ``maps`` fit them."""
        image, total = (maps.conj() * coil_images).sum(0), _energy(coil_images)
        # Little folds along Z, so the fit starts wider there.
        inward_z = np.clip(10 * (rule.reach + 0.2 - np.abs(self.grid[0])), 0, 1)
        inward_y = np.clip(10 * (rule.reach - np.abs(self.grid[1])), 0, 1)
        # Bright fat must not outweigh all else.
        counts = np.outer(inward_z, inward_y)[..., None].astype(np.float32) / (total + brightness(image) ** 2 + TINY)
        if math.isfinite(rule.outlier):
            misfit, usual = _misfit(image, total, counts * total)
            counts *= np.clip(1 - (misfit / max(rule.outlier, USUAL_RATIO * usual)) ** 2, 0, 1) ** 2
        # Where no voxel counts, the maps stay as they are.
        weighted, weights = (
            coil_images * (image.conj() * counts) + 1e-6 * maps,
            np.square(np.abs(image)) * counts + 1e-6,
        )
        return FieldFit(weights, self.grid, terms=self._terms, span=[SPAN] * 3, roughness=rule.roughness).solve(
            weighted
        )

    def _refit(self, kspace: np.ndarray, maps: np.ndarray, image: np.ndarray, roughness: float) -> SmoothField:
        """Fit new maps to the acquired points alone. Holes that the last ``maps`` filled would hold the fit back."""
        energy = np.square(np.abs(image))
        fit = FieldFit(energy, self.grid, terms=self._terms, span=[SPAN] * 3, roughness=roughness)
        weights, conjugate = np.sqrt(self._weights), image.conj()
        acquired = self._without_maps.coil_images(kspace * weights[..., None, None])
        start = fit.solve(maps * energy)
        return fit.refine(
            start,
            acquired * conjugate,
            lambda field: self._without_maps.filtered(field * image, weights) * conjugate,
            MAP_STEPS,
        )


def _misfit(image: np.ndarray, total: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, float]:
    """Return the share of the coils' ``total`` energy round each voxel that ``image`` misses, and its median."""
    misfit = _smoothed(total - np.square(np.abs(image))) / (_smoothed(total) + TINY)
    return misfit, float(np.quantile(misfit, 0.5, weights=weights + TINY, method="inverted_cdf"))


def _energy(coil_images: np.ndarray) -> np.ndarray:
    return np.square(np.abs(coil_images)).sum(0)


def _smoothed(energy: np.ndarray) -> np.ndarray:
    """Average ``(Z, Y, X)`` over three by three voxels of the plane."""
    return scipy.ndimage.uniform_filter(energy, (1, 3, 3) if len(energy) == 1 else (3, 3, 1), mode="nearest").clip(0)
