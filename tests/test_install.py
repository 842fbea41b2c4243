import shutil
import subprocess
import sys
from pathlib import Path

CHECKOUT = Path(__file__).parents[1]

MAIN_JOB = """
import sys
sys.path.insert(0, sys.argv[1])

class NotInstalled:
    def find_spec(self, name, path=None, target=None):
        if name in ("torch", "onnx"):
            raise ModuleNotFoundError(name=name)

sys.meta_path.insert(0, NotInstalled())
from flowinfer.gadgets import chain_file
from flowinfer.runtime.cli import infer
from flowinfer.train.cli import simulate
assert infer.__file__.startswith(sys.argv[1]) and "flow" in chain_file.installed_chains()
simulate.main("-o scan.h5 --matrix 4,24,10 --frames 6 --rate 5".split(), standalone_mode=False)
infer.main("scan.h5 -o out".split())
"""


def test_a_wheel_runs_the_main_job_without_torch(tmp_path):
    shutil.copytree(
        CHECKOUT, tmp_path / "source", ignore=shutil.ignore_patterns(".*", "build", "demo", "runs", "*.egg-info")
    )
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-build-isolation"]
    subprocess.run([*install, "--target", tmp_path / "site", tmp_path / "source"], check=True)
    subprocess.run([sys.executable, "-c", MAIN_JOB, tmp_path / "site"], cwd=tmp_path, check=True)
    assert (tmp_path / "out" / "report.html").exists()
    assert (tmp_path / "site" / "flowinfer" / "train" / "weights" / "default.pt").exists()
