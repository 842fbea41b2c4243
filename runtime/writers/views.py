"""Upright views of a result, and the names of their sides. Every picture that we write is hung by these."""

from dataclasses import dataclass

import numpy as np

from flowinfer.runtime.data.axes import IMAGE_AXES
from flowinfer.runtime.data.result import ALONG_AXIS_COSINE, Result
from flowinfer.runtime.flow.field import component_weights, is_volume
from flowinfer.runtime.flow.grid import Grid, plane_axes, unit
from flowinfer.runtime.flow.quantities import Flow

SIDES = (("R", "L"), ("A", "P"), ("F", "H"))
"""The letters at the low and the high end of each LPS axis."""
UNPLACED_SIDES = tuple(("", f"+{name}") for name in IMAGE_AXES)
"""Without a stated orientation, the affine's axes are those of the acquisition."""
PLANES = ("sagittal", "coronal", "axial")
PIXELS = 160
"""Along the longer side of a resampled view."""
CLOSE_UP_IN_RADII = 3
ALONG_VESSEL_COSINE = 0.8
WHITE_PERCENTILE = 99
FADED_BELOW = 0.1
"""Velocity is hidden below this share of the white magnitude, as it is noise, and fully shown from twice that."""
CONTOUR_COLOUR = "#ffb000"
CENTRE_LINE_COLOUR = "#00c8ff"


def component_labels(result: Result) -> list[str]:
    """Name the positive direction of each velocity component: in the patient if possible, else in the acquisition."""
    if result.is_placed:
        return [f"{name[:-1]}\N{RIGHTWARDS ARROW}{name[-1]}" for name in result.component_names()]
    labels = []
    for vector in result.directions:
        axis = np.abs(vector).argmax()
        name = ("+" if vector[axis] > 0 else "\N{MINUS SIGN}") + IMAGE_AXES[axis]
        labels.append(name if abs(vector[axis]) > ALONG_AXIS_COSINE else f"oblique {name}")
    return labels


def velocity_opacity(brightness: np.ndarray) -> np.ndarray:
    """Return how much of the velocity to show where the magnitude is this share of white."""
    return np.clip(brightness / FADED_BELOW - 1, 0, 1)


@dataclass(frozen=True)
class View:
    """An upright rectangle in the patient."""

    centre_mm: np.ndarray
    axes: np.ndarray
    """``(2, 3)``, the LPS unit vectors that point right and up."""
    half_size_mm: np.ndarray
    """Half of the width and the height."""
    is_placed: bool = True
    """Whether LPS is the patient's. If not, nothing is named after the patient."""

    def positions_mm(self) -> np.ndarray:
        """Return the centres ``(rows, columns, 3)`` of its pixels, from the bottom left."""
        counts = np.ceil(PIXELS * self.half_size_mm / self.half_size_mm.max())
        ticks_mm = [half * ((2 * np.arange(n) + 1) / n - 1) for half, n in zip(self.half_size_mm, counts, strict=True)]
        return self.centre_mm + np.stack(np.meshgrid(*ticks_mm), -1) @ self.axes

    def project(self, positions_mm: np.ndarray) -> np.ndarray:
        """Return ``(2, n)``: how far right of its centre and above it the ``positions_mm (n, 3)`` appear."""
        return self.axes @ (positions_mm - self.centre_mm).T

    def sides(self) -> tuple[str, str, str, str]:
        """Return the names of what lies at its left, right, bottom and top."""
        names = SIDES if self.is_placed else UNPLACED_SIDES
        (left, right), (bottom, top) = (
            names[np.abs(axis).argmax()][:: 1 if axis[np.abs(axis).argmax()] > 0 else -1] for axis in self.axes
        )
        return left, right, bottom, top

    def name(self) -> str:
        """Return a name such as ``axial`` or ``sagittal, tilted 25°``."""
        cosines = np.abs(np.cross(*self.axes))
        if not self.is_placed:
            return " and ".join(name for axis, name in enumerate(IMAGE_AXES) if axis != cosines.argmax())
        if cosines.max() > ALONG_AXIS_COSINE:
            return PLANES[cosines.argmax()]
        return f"{PLANES[cosines.argmax()]}, tilted {np.degrees(np.arccos(cosines.max())):.0f}\N{DEGREE SIGN}"


@dataclass(frozen=True, kw_only=True)
class SlabView(View):
    """The whole slab, seen along one of its own axes and turned upright. Its voxels are shown without resampling."""

    axis: int
    """The axis of ``(Z, Y, X)`` that it looks along. The other two are an image's rows and columns, in that order."""
    from_pixels: np.ndarray
    """``(3, 3)``, the affine map from an image's (column, row) to mm right of the centre and above it."""

    @classmethod
    def along(cls, result: Result, axis: int) -> "SlabView":
        return cls.of_grid(Grid(result.affine, result.mask.shape), axis, result.is_placed)

    @classmethod
    def of_grid(cls, grid: Grid, axis: int, is_placed: bool) -> "SlabView":
        edges_mm = grid.affine[:3, 2::-1].T
        corners_mm = grid.positions_mm(np.argwhere(np.ones((2, 2, 2))) * grid.shape - 0.5)
        centre_mm, axes = corners_mm.mean(0), plane_axes(unit(edges_mm[axis]))
        row_mm, column_mm = np.delete(edges_mm, axis, 0)
        from_pixels = np.eye(3)
        from_pixels[:2] = axes @ np.transpose([column_mm, row_mm, grid.affine[:3, 3] - centre_mm])
        half_size_mm = np.ptp(corners_mm @ axes.T, axis=0) / 2
        return cls(centre_mm, axes, half_size_mm, is_placed, axis=axis, from_pixels=from_pixels)


def orthogonal_views(result: Result) -> list[SlabView]:
    """Return the view of a single slice, or else three views in the order sagittal, coronal and axial."""
    if len(result.mask) == 1:
        return [SlabView.along(result, 0)]
    views = [SlabView.along(result, axis) for axis in range(3)]
    return sorted(views, key=lambda view: int(np.abs(np.cross(*view.axes)).argmax())) if result.is_placed else views


def on_white_scale(image: np.ndarray) -> np.ndarray:
    """Scale an image so that 1 is white."""
    return image / (np.percentile(image, WHITE_PERCENTILE) or image.max() or 1)


def angiogram(result: Result, view: SlabView) -> np.ndarray:
    """Return the maximum of the PC-MRA along a view, ``(rows, columns)``, with white at 1."""
    return on_white_scale((result.pcmra * result.mask).max(view.axis))


def place_of(result: Result, flow: Flow) -> tuple[SlabView, np.ndarray, str]:
    """Return a view that shows where a plane lies, its image with white at 1, and what that image is."""
    if not is_volume(result):
        z = np.unravel_index(flow.region.grid.nearest_voxels(flow.centre_mm), result.mask.shape)[0]
        return SlabView.along(result, 0), on_white_scale(result.magnitude[flow.peak_frame, z]), "the slice"
    # The view is along the slab's thinnest side, unless that runs along the vessel and would hide the plane's place.
    edges_mm, voxel_mm = result.affine[:3, 2::-1].T, result.voxel_mm[::-1]
    is_across = np.abs(edges_mm @ flow.normal) < ALONG_VESSEL_COSINE * voxel_mm
    view = SlabView.along(result, int(np.where(is_across, voxel_mm * result.mask.shape, np.inf).argmin()))
    return view, angiogram(result, view), "angiogram"


@dataclass(frozen=True)
class CloseUp:
    """The plane of a measurement at peak flow. Its images are ``(rows, columns)``, from the bottom left."""

    view: View
    brightness: np.ndarray
    """The magnitude, with white at 1."""
    through_cm_s: np.ndarray
    """The velocity along the normal."""

    @classmethod
    def of(cls, result: Result, flow: Flow) -> "CloseUp":
        radius_mm = max(np.linalg.norm(line - flow.centre_mm, axis=1).max() for line in flow.contours_mm)
        half_size_mm = np.full(2, CLOSE_UP_IN_RADII * radius_mm)
        view = View(flow.centre_mm, plane_axes(flow.normal), half_size_mm, result.is_placed)
        weights = component_weights(result, flow.normal)
        assert weights is not None
        through = np.tensordot(weights.astype(np.float32), result.velocity[:, flow.peak_frame], 1)
        grid, positions_mm = flow.region.grid, view.positions_mm()
        samples = grid.sample(np.stack([result.magnitude[flow.peak_frame], through], -1), positions_mm)
        is_imaged = grid.contains(positions_mm)
        brightness = np.zeros(is_imaged.shape)
        brightness[is_imaged] = on_white_scale(samples[is_imaged, 0])
        return cls(view, brightness, samples[..., 1])
