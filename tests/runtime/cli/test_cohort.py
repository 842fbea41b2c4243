import csv
import json
import os
import shutil
import signal
import subprocess

import numpy as np
import pytest
from distributed import LocalCluster
from serving import wait_for
from support import BIN, as_stream, assert_refused, edited, run

from flowinfer.runtime import read_result
from flowinfer.runtime.cli.infer import main

NAMES = ["a/scan", "b/scan", "b/=SUM(1)", "b/flüssig 2"]


@pytest.fixture
def scans(scan_file, tmp_path):
    for name in NAMES:
        (tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(scan_file, tmp_path / "in" / f"{name}.h5")
    return tmp_path / "in"


def statuses(output):
    rows = csv.DictReader((output / "summary.csv").read_text("utf-8-sig").splitlines())
    return sorted(row["status"] for row in rows)


def test_a_cohort_passes_a_bad_scan_and_resumes(scans, scan_file, result, tmp_path):
    arguments = (scans, "-o", out := tmp_path / "out", "--format", "h5")
    (scans / "a" / "scan.h5").write_bytes(scan_file.read_bytes()[:9000])
    first = run(main, *arguments)
    assert (first.exit_code, statuses(out)) == (1, ["done"] * 3 + ["failed"])
    assert "3 of 4 scans have results" in first.stdout
    assert not (out / "a").exists()

    shutil.copyfile(scan_file, scans / "a" / "scan.h5")
    (out / "b" / "scan" / "flow.h5").unlink()
    assert (run(main, *arguments).exit_code, statuses(out)) == (0, ["done"] * 2 + ["done before"] * 2)
    for name in NAMES:
        np.testing.assert_array_equal(read_result(out / name / "flow.h5").velocity, result.velocity)

    # Results of other settings are neither taken for done nor replaced.
    assert (run(main, *arguments, "--venc", 80).exit_code, statuses(out)) == (1, ["failed"] * 4)
    assert (run(main, *arguments).exit_code, statuses(out)) == (0, ["done before"] * 4)


def test_a_folder_that_another_run_has_replaced_is_not_done_before(scans, tmp_path):
    arguments = (scans / "b", "-o", out := tmp_path / "out", "--format", "h5")
    run(main, *arguments)
    run(main, scans / "b" / "scan.h5", "-o", out / "scan", "--format", "h5", "--venc", 80, "--overwrite")
    assert (run(main, *arguments).exit_code, statuses(out)) == (1, ["done before"] * 2 + ["failed"])
    assert read_result(out / "scan" / "flow.h5").provenance.settings["venc"] == [80] * 3

    # Release 0.1.0 wrote records without "content", and its single runs left them in place.
    for record in out.glob("*/.flowinfer.json"):
        earlier = json.loads(record.read_text())
        del earlier["content"]
        record.write_text(json.dumps(earlier))
    later_s = record.stat().st_mtime + 60
    os.utime(record.with_name("flow.h5"), (later_s, later_s))
    assert (run(main, *arguments).exit_code, statuses(out)) == (1, ["done before"] + ["failed"] * 2)


def test_another_scan_of_the_same_size_and_time_is_not_done_before(scan, tmp_path):
    for site, each in (("a", scan), ("b", edited(scan, lambda head, data: (head, data.conj())))):
        (tmp_path / site).mkdir()
        for name in ("1.mrd", "2.mrd"):
            (tmp_path / site / name).write_bytes(as_stream(each))
            os.utime(tmp_path / site / name, (0, 0))
        run(main, tmp_path / site, "-o", tmp_path / "out", "--format", "h5", "--model", "zero-filled")
    assert statuses(tmp_path / "out") == ["failed"] * 2


def test_a_users_own_summary_is_not_replaced(scans, tmp_path):
    (tmp_path / "summary.csv").write_text("mine")
    assert_refused(run(main, scans, "-o", tmp_path), "--overwrite")


def test_no_scan_is_lost_when_a_dask_worker_is_killed(scans, result, tmp_path):
    out = tmp_path / "out"
    with LocalCluster(
        2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0", silence_logs=50
    ) as cluster:
        command = [BIN / "flow-infer", "in", "-o", "out", "--format", "h5", "--scheduler", cluster.scheduler_address]
        with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.DEVNULL) as process:
            busy = wait_for(
                lambda: [worker.name for worker in list(cluster.scheduler.workers.values()) if worker.processing]
            )
            os.kill(cluster.workers[busy[0]].pid, signal.SIGKILL)
        assert process.returncode == 0
    for name in NAMES:
        np.testing.assert_array_equal(read_result(out / name / "flow.h5").velocity, result.velocity)
