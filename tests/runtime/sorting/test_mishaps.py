"""Scans with one mishap each give the tube's true flow."""

import pytest
from support import run

from flowinfer.runtime import reconstruct
from flowinfer.runtime.cli.measure import main
from flowinfer.runtime.writers.flow_h5 import write_result

INFERRED_FRAMES = {
    "stamps-in-ms": (),
    "stamps-reset": (),
    "uneven-frames": (),
    "spike": (),
    "empty-frame": (6,),
    "thin-last-frame": (9,),
}


@pytest.mark.parametrize("name", INFERRED_FRAMES)
def test_a_mishap_costs_neither_volume_nor_peak(name, test_data, tmp_path):
    result = reconstruct(test_data / "mishaps" / f"{name}.h5")
    write_result(result, tmp_path)
    printed = run(main, tmp_path / "flow.h5", "--point", "0,0,0", "--radius", 14).stdout
    numbers = dict(line.split(": ", 1) for line in printed.splitlines() if ": " in line)
    assert float(numbers["net_volume_ml"]) == pytest.approx(47.2, rel=0.08)
    assert float(numbers["peak_velocity_cm_s"]) == pytest.approx(101 if name == "uneven-frames" else 91, rel=0.15)
    assert result.reading.inferred_frames == INFERRED_FRAMES[name]
