"""The CMRx4DFlow challenge's case folders, in and out, and scoring on them."""

import csv
import shutil

import h5py
import numpy as np
import pytest
from support import assert_refused, run, simulate, write_case

from flowinfer.runtime import FlowError, reconstruct
from flowinfer.runtime.cli.infer import main
from flowinfer.runtime.data.fourier import to_kspace
from flowinfer.runtime.data.header import Header
from flowinfer.runtime.readers.challenge_params import Params
from flowinfer.runtime.readers.sources import open_scan
from flowinfer.train.checkpoints.checkpoint import load_checkpoint
from flowinfer.train.cli.evaluate import main as eval_main
from flowinfer.train.cli.simulate import main as simulate_main
from flowinfer.train.cli.train import main as train_main
from flowinfer.train.fitting.loop import train
from flowinfer.train.recipe import load_recipe
from flowinfer.train.simulation.coils import complex_noise
from flowinfer.train.simulation.patterns import sampling_mask

CASE = "TaskR1R2/ValidationSet/Aorta/Center007/Vendor/P001"
PARAMS = "FA,RR,resolution,spatial_order,VENC,venc_order\n7,900.0,2.5;2.0;3.0,HF;AP;RL,150;100;50,FH;AP;RL\n"


@pytest.fixture(scope="module")
def truth():
    return simulate(matrix=(4, 36, 12), frames=6, pattern="full", rate=1)[1]


@pytest.fixture(scope="module")
def root(truth, tmp_path_factory):
    rng = np.random.default_rng(0)
    kspace = to_kspace(truth.images[:, :, None] * truth.maps, (3, 4, 5))
    masks = {rate: sampling_mask("kt-gaussian", (1, 6, 12, 36), rate, rng)[0] for rate in (4, 8)} | {1: None}
    root = tmp_path_factory.mktemp("challenge")
    write_case(root / CASE, kspace + 0.002 * complex_noise(kspace.shape, rng), truth.maps, truth.roi, PARAMS, masks)
    return root


def test_a_case_gives_images_on_its_own_scale_and_velocity_in_patient_axes(root, truth):
    with h5py.File(root / CASE / "kdata_full.mat"):  # As in a notebook that has looked at it first.
        result = reconstruct(root / CASE / "kdata_full.mat", background="off")
    np.testing.assert_allclose(result.images, truth.images, atol=0.01)
    fh, ap, rl = np.angle(truth.images[1:] * truth.images[0].conj())[:, :, truth.roi] / np.pi
    np.testing.assert_allclose(result.velocity[:, :, truth.roi], [50 * rl, 100 * ap, 150 * fh], atol=1)
    np.testing.assert_allclose(result.affine[:3, :3], [[0, 0, 3], [0, 2, 0], [-2.5, 0, 0]], atol=1e-6)
    assert result.frame_ms == 150


def test_a_submission_keeps_the_tree(root, truth, tmp_path):
    assert run(main, root, "-o", tmp_path, "--format", "submission").exit_code == 0
    for rate in (4, 8):
        sparse = np.load(tmp_path / CASE / f"img_ktGaussian{rate}.npz")
        assert [sparse[key].dtype for key in ("coords", "data", "shape")] == [np.int32, np.complex64, np.int64]
        np.testing.assert_array_equal(sparse["coords"], np.argwhere(np.broadcast_to(truth.roi, sparse["shape"])))
        expected = truth.images[:, :, truth.roi].ravel()
        assert np.linalg.norm(sparse["data"] - expected) < 0.15 * np.linalg.norm(expected)
        header, seconds = (tmp_path / CASE / f"recontime_ktGaussian{rate}.csv").read_text().split()
        assert (header, float(seconds) > 0) == ("recontime", True)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + PARAMS.replace("\n", "\r\n").replace("venc_order", " VENC_order "),
        "Case 1\n\n" + PARAMS + ",,,,,\n",
        'RR;resolution;VENC;venc_order\n900;"2,5;2;3";"150;100;50";"FH;AP;RL"\n',
        PARAMS.replace(",", "\t"),
        PARAMS.replace("resolution", "Resolution (mm)").replace("RR", "RR [ms]").replace("VENC,", "VENC (cm/s),"),
        PARAMS.replace("resolution", "voxel_size_mm"),
        "RR,resolution,VENC,venc_order\n900,\"[2.5, 2, 3]\",150; 100; 50,\"['FH', 'AP', 'RL']\"",
    ],
)
def test_params_as_people_save_them(text, tmp_path):
    (tmp_path / "params.csv").write_text(text, "utf-8")
    params = Params(tmp_path / "params.csv")
    assert (params.numbers("resolution", 3), params.numbers("venc", 3)) == ([2.5, 2, 3], [150, 100, 50])
    assert (params.items("venc_order"), params.numbers("rr", 1)) == (["FH", "AP", "RL"], [900])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (PARAMS.replace(",", ";"), "put lists in quotes"),
        (PARAMS + PARAMS.splitlines()[1].replace("150", "80"), "exactly one row"),
        (PARAMS.replace("150;100;50", ""), "add --venc"),
        (PARAMS.replace("900.0", '"1,000"'), "rr is"),
        (PARAMS.replace("150;100;50", "150;100"), "venc is"),
        ("nothing", "no header"),
        (PARAMS.replace("2.5;2.0;3.0", ""), "states no voxel size"),
        (PARAMS.replace("resolution", "pixdim"), "states no voxel size"),
        (PARAMS.replace("resolution", "resolution (cm)"), "states no voxel size"),
        (PARAMS.replace("2.5;2.0;3.0", "0.0025;0.002;0.003"), "three numbers in mm"),
        (PARAMS.replace("150;100;50", "150;;"), "venc is"),
        (PARAMS.replace("900.0", "0.9"), "check RR"),
        (PARAMS.replace("HF;AP;RL", ""), "needs a column headed spatial_order"),
        (PARAMS.replace("HF;AP;RL", "HF;AP;FH"), "three axes once"),
    ],
)
def test_unclear_params_are_refused(text, message, root, tmp_path):
    shutil.copytree(root / CASE, tmp_path / "case")
    (tmp_path / "case" / "params.csv").write_text(text)
    with pytest.raises(FlowError, match=message):
        reconstruct(tmp_path / "case" / "kdata_ktGaussian4.mat")


def test_the_voxel_size_comes_from_the_field_of_view_or_is_asked_for(root, tmp_path):
    shutil.copytree(root / CASE, tmp_path / "case")
    (tmp_path / "case" / "params.csv").write_text("resolution,FOV,VENC\n,10;72;36,150\n")
    with open_scan(tmp_path / "case" / "kdata_full.mat") as scan:
        assert Header(scan.header_xml).spaces()[1].voxel_mm == (2.5, 2, 3)
    (tmp_path / "case" / "params.csv").unlink()
    with pytest.raises(FlowError, match="states no voxel size"):
        reconstruct(tmp_path / "case" / "kdata_full.mat", venc=150, directions="FH,AP,RL")


def test_flow_eval_scores_cases_and_simulations(root, tmp_path):
    run(simulate_main, "-o", tmp_path / "scan.h5", "--matrix", "3,36,12", "--frames", 6, "--rate", 6)
    models = ("--model", "default,zero-filled", "--pytorch", "--only", "scores")
    finished = run(eval_main, root, tmp_path / "scan.h5", "-o", tmp_path / "out", *models, "--rates", "1,6")
    assert finished.exit_code == 0
    rows = list(csv.DictReader((tmp_path / "out" / "scores.csv").read_text("utf-8-sig").splitlines()))
    assert [row["R"] for row in rows] == list("116666")
    assert [row["model"] for row in rows] == ["cg-sense (for default)", *["zero-filled", "default"] * 2, "zero-filled"]
    perfect = {"RelErr": 0, "SSIM": 1, "Slope": 1, "PeakErr": 0, "NetFlowErr": 0, "CurveErr": 0, "TimeCorr": 1}
    assert {name: float(rows[1][name]) for name in perfect} == pytest.approx(perfect, abs=1e-4)
    for learned, plain in (rows[2:4], rows[4:]):
        assert float(learned["RelErr"]) < 0.5 * float(plain["RelErr"])
    assert len(list((tmp_path / "out").glob("*.png"))) == 4
    assert_refused(run(eval_main, root / CASE / "kdata_ktGaussian4.mat", "-o", tmp_path / "other"), "no truth")


@pytest.mark.parametrize("paper", ["clear", "flowmodl", "modl", "jssl", "flowvn", "cmag"])
def test_a_papers_recipe_trains_on_cases(paper, root, tmp_path):
    """At a fraction of its size."""
    small = {
        "clear": {"tolerance": 0.3},
        "flowmodl": {"cascades": 2, "width": 4, "blocks": 1, "cg_steps": 2},
        "jssl": {"stages": 2, "filters": 2, "reach": 1},
        "cmag": {"unrolls": 2, "steps": 2, "widths": [4, 4, 4]},
    }
    unlabelled = [str(root / CASE / "kdata_ktGaussian4.mat")] if paper in ("jssl", "cmag") else []
    recipe = load_recipe(f"{paper}-paper", data=[str(root)], self_supervised_data=unlabelled, max_loss=None).shortened(
        2
    )
    phases = [
        phase.model_copy(update={"batch": 1, "rates": [6], "crop": phase.crop and (8, 20)}) for phase in recipe.phases
    ]
    recipe = recipe.model_copy(update={"architecture": recipe.architecture | small[recipe.method], "phases": phases})
    train(recipe.shortened(1), tmp_path / "one.pt")
    train(recipe, tmp_path / "two.pt")
    one, two = (load_checkpoint(tmp_path / name) for name in ("one.pt", "two.pt"))
    assert any((a != b).any() for a, b in zip(one.model.parameters(), two.model.parameters(), strict=True))
    assert "recorded scan(s)" in two.info().trained_on
    assert b"Center007" not in (tmp_path / "two.pt").read_bytes()
    assert not (tmp_path / "two.cache").exists()


def test_a_papers_recipe_asks_for_data(tmp_path):
    assert_refused(run(train_main, "flowmodl-paper", "-o", tmp_path / "a.pt"), "add --data")
