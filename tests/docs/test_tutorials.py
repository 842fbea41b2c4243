"""The tutorials' commands run as they are printed, and give what the text promises."""

import csv
import re

import pytest
from tutorials import PICTURES, SERVER_PORT, TUTORIALS, code_blocks, run_tutorial


def follow(name, folder):
    printed = run_tutorial(name, folder)
    quoted = "".join(code_blocks(name, "text")).splitlines()
    assert [line for line in quoted if line not in printed.splitlines()] == []
    assert [drawn for drawn in PICTURES[name].values() if not (folder / drawn).exists()] == []
    return printed


def rows_of(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_every_tutorial_and_picture_is_known_to_the_script():
    expected = {f"{name}.md" for name in PICTURES}
    expected |= {f"{name}-{label}.png" for name, labels in PICTURES.items() for label in labels}
    assert {path.name for path in TUTORIALS.iterdir()} == expected


def test_no_tutorial_would_reach_a_server_on_the_default_port():
    lines = [line for name in PICTURES for block in code_blocks(name, "sh") for line in block.splitlines()]
    networked = [line for line in lines if re.search("flow-serve|flow-send", line)]
    assert networked
    assert all(SERVER_PORT in line for line in networked)


def test_a_raw_file_gives_both_aortas_with_their_true_peak(tmp_path):
    printed = follow("first-scan", tmp_path)
    assert "Warning" not in printed
    rows = rows_of(tmp_path / "flows.csv")
    assert [row["vessel"] for row in rows] == ["ascending aorta", "descending aorta"]
    assert [float(row["peak_velocity_cm_s"]) for row in rows] == pytest.approx([120, 120], rel=0.08)


def test_a_mild_acceleration_is_trusted_and_an_extreme_one_is_not(tmp_path):
    printed = follow("trust-a-protocol", tmp_path)
    assert re.findall(r"^full.h5: ([A-Z ]+):", printed, re.MULTILINE) == ["YES", "NO"]


def test_a_fine_tuned_model_is_scored_and_served(tmp_path):
    follow("fine-tune", tmp_path)
    assert "ours.onnx" in (tmp_path / "scores" / "table.md").read_text("utf-8")
    assert "ours.onnx" in (tmp_path / "server.log").read_text("utf-8")
