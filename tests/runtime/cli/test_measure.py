"""``flow-measure``, from results on disk to the table and its pictures."""

import csv

import numpy as np
import pytest
from analytic_vessels import axial, straight
from PIL import Image
from support import assert_refused, run

from flowinfer.runtime import FlowError, write_outputs
from flowinfer.runtime.cli.measure import main
from flowinfer.runtime.cli.measure_inputs import Point, read_points
from flowinfer.runtime.flow.grid import plane_axes
from flowinfer.runtime.writers.flow_table import failure_row, write_table
from flowinfer.runtime.writers.vessel_picture import View

AORTAS = [straight((0, -30, 0), (0, 0, 1), 13, 70), straight((15, 30, 0), (0, 0, -1), 11, 50)]


@pytest.fixture(scope="module")
def cohort(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cohort")
    write_outputs(axial(AORTAS, snr=200), folder / "site" / "=one", "h5")
    write_outputs(axial([]), folder / "still", "h5")
    write_outputs(axial(AORTAS), folder / ".partial-x", "h5")
    return folder


def rows_of(path):
    return list(csv.DictReader(path.read_text("utf-8").splitlines()))


def test_a_cohort_gives_a_row_and_a_picture_for_each_vessel(cohort, tmp_path, monkeypatch):
    table = tmp_path / "flows.csv"
    finished = run(main, cohort, cohort / "site", "--table", table)
    assert finished.exit_code == 0
    assert "still: no vessel found" in finished.stderr
    rows = rows_of(table)
    assert [(row["scan"], row["vessel"]) for row in rows] == [
        (f"{cohort}/site/=one", name) for name in ("ascending aorta", "descending aorta")
    ]
    assert [float(row["net_volume_ml"]) for row in rows] == pytest.approx([70, 50], rel=0.02)
    assert [float(rows[1][f"point_{axis}_mm"]) for axis in "lps"] == pytest.approx([15, 30, 0], abs=0.5)
    for row in rows:
        with Image.open(tmp_path / row["picture"]) as picture:
            assert (np.asarray(picture)[..., :3] == (255, 176, 0)).all(-1).sum() > 100
    assert_refused(run(main, cohort, "--table", table), "--overwrite")

    # The pictures of the table that is replaced go with it, and the user's files stay.
    (tmp_path / "flows-vessels" / "notes.png").touch()
    monkeypatch.chdir(cohort / "site")
    assert run(main, "=one", "--point", "0,-25,0", "--table", table, "--overwrite").exit_code == 0
    assert [row["scan"] for row in rows_of(table)] == ["'=one"]
    left = sorted(path.name for path in (tmp_path / "flows-vessels").iterdir())
    assert left == ["1-one-point-1.csv", "1-one-point-1.png", "notes.png"]


def test_a_failure_costs_only_its_own_row(cohort, tmp_path):
    (tmp_path / "flow.h5").write_text("damaged")
    (tmp_path / "points.csv").write_text("scan,vessel,l,p,s\n=one,AAo,4,-27,0\n=one,nothing,-45,40,0\n")
    finished = run(main, tmp_path, cohort, "--points", tmp_path / "points.csv", "--table", tmp_path / "flows.csv")
    assert finished.exit_code == 1
    damaged, found, missed = rows_of(tmp_path / "flows.csv")
    assert "not a readable flow.h5" in damaged["warnings"]
    assert (found["vessel"], round(float(found["net_volume_ml"]))) == ("AAo", 70)
    assert (missed["vessel"], missed["net_volume_ml"]) == ("nothing", "")
    assert "no vessel" in missed["warnings"]


def test_one_point_prints_its_numbers_or_is_refused(cohort, tmp_path):
    finished = run(main, cohort / "site", "--point", "15,38,0", "--radius", 14)
    printed = dict(line.split(": ") for line in finished.stdout.splitlines())
    assert float(printed["net_volume_ml"]) == pytest.approx(50, rel=0.02)
    assert float(printed["normal_s"]) == -1
    assert_refused(run(main, cohort / "still", "--point", "0,0,0", "-o", tmp_path / "out"), "no vessel")
    assert_refused(run(main, tmp_path), "holds no flow.h5")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "text",
    [
        "vessel,l,p,s\nAAo,-4.5,-34,15\n",
        "\ufeffMy points\r\n\r\nName;Point L (mm);Point P (mm);Point S (mm)\r\nAAo;-4,5;-34;15\r\n;;;\r\n",
        "label\tr\ta\ts\tdefined\nAAo\t4.5\t34\t15\t1",
    ],
)
def test_points_as_people_save_them(text, tmp_path):
    (tmp_path / "points.csv").write_text(text, "utf-8", newline="")
    assert read_points(tmp_path / "points.csv") == [Point("AAo", [-4.5, -34, 15])]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x,y,z\n1,2,3", "could be either"),
        ("l,p,s\n1,2", "line 2 needs a number for s"),
        ("l,p,s\n1,5,2,3", "more cells"),
        ("l,p,s,L\n1,2,3,4", "twice"),
        ("l,p,s\n", "no points"),
    ],
)
def test_unclear_points_are_refused(text, message, tmp_path):
    (tmp_path / "points.csv").write_text(text)
    with pytest.raises(FlowError, match=message):
        read_points(tmp_path / "points.csv")


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(("normal", "sides"), [((0, 0.6, 0.8), "RLPA"), ((0, 1, 0), "RLFH"), ((0.8, 0, 0.6), "APFH")])
def test_pictures_stand_upright_whichever_way_the_plane_faces(normal, sides, sign):
    view = View(np.zeros(3), plane_axes(sign * np.array(normal)), np.ones(2))
    assert "".join(view.sides()) == sides
    np.testing.assert_allclose(view.axes @ normal, 0, atol=1e-12)


def test_our_own_table_serves_as_points_even_with_a_row_that_was_not_measured(tmp_path):
    measured = {"vessel": "aorta", "point_l_mm": 1.0, "point_p_mm": 2.0, "point_s_mm": 3.0}
    write_table([failure_row("b", "", "it is damaged"), measured], tmp_path / "flows.csv")
    assert [(point.name, point.position_mm) for point in read_points(tmp_path / "flows.csv")] == [("aorta", [1, 2, 3])]
