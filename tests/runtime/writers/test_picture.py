"""``flow.png`` stands upright, and names only what the scan states."""

from dataclasses import replace
from itertools import permutations

import numpy as np
import pytest
from analytic_vessels import scan_of
from matplotlib.backends.backend_agg import FigureCanvasAgg
from scipy.spatial.transform import Rotation
from support import from_images

from flowinfer.runtime import Geometry, reconstruct
from flowinfer.runtime.data.geometry import voxel_positions_mm
from flowinfer.runtime.writers.picture import picture

TOWARDS = {"L": (1, 0, 0), "R": (-1, 0, 0), "P": (0, 1, 0), "A": (0, -1, 0), "H": (0, 0, 1), "F": (0, 0, -1)}
SLABS = [np.eye(3)[list(order)] * [[1], [-1], [1]] for order in permutations(range(3))]
OBLIQUE = Rotation.from_euler("xyz", [20, -65, 130], degrees=True).as_matrix()


@pytest.mark.parametrize("axes", [*SLABS, OBLIQUE])
def test_what_lies_to_a_side_of_the_patient_is_drawn_at_that_letter(axes):
    result = scan_of([], (1, 20, 30), Geometry((2.0, 3.0, 5.0), axes), directions=[axes[2]])
    sides = ["APFH", "RLFH", "RLPA"][np.abs(axes[2]).argmax()]
    for letter, is_top in ((sides[1], False), (sides[3], True)):
        ramp = 0.5 + np.tensordot(TOWARDS[letter], voxel_positions_mm(result.affine, result.mask.shape), 1) / 100
        figure = picture(replace(result, magnitude=np.broadcast_to(ramp, result.magnitude.shape)))
        canvas, panel = FigureCanvasAgg(figure), figure.axes[0]
        canvas.draw()
        assert "".join(text.get_text() for text in panel.texts) == sides
        x, y = panel.transData.transform([(-15, 0), (15, 0), (0, -15), (0, 15)]).astype(int).T
        left, right, bottom, top = np.asarray(canvas.buffer_rgba())[::-1][y, x, 0].astype(int)
        along, across = (top - bottom, right - left) if is_top else (right - left, top - bottom)
        assert along > 60 > 2 * abs(across)


def test_a_scan_without_orientation_names_no_side_of_the_patient():
    scan = from_images(np.ones((2, 3, 1, 8, 8)), Geometry(axes=np.zeros((3, 3))))
    figure = picture(reconstruct(scan, venc=100, directions="-slice", model="zero-filled"))
    assert {text.get_text() for text in figure.axes[1].texts} == {"", "+read", "+phase"}
    assert figure.axes[1].get_title() == "velocity \N{MINUS SIGN}slice"
    assert "orientation not stated" in figure.get_suptitle()


def test_inferred_frames_are_marked():
    result = scan_of([], (1, 8, 8), Geometry())
    result.velocity[:, 4] = 100

    def mark(*frames):
        return picture(replace(result, reading=result.reading.changed(inferred_frames=frames))).get_supxlabel()

    assert mark() == ""
    assert mark(4, 7) == "This frame is mostly inferred from its neighbours"
    assert mark(7, 9) == "Other frames are mostly inferred: 7, 9"
