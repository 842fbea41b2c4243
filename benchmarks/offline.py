"""Download the small packages that half_hour.py needs on a Linux machine with PyTorch and no network.

That machine is taken to have NumPy, SciPy, h5py and TensorBoard as well. Name any that it lacks.
"""

import argparse
import shutil
import subprocess
import sys
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[1]
WHEELS = CHECKOUT / "runs" / "wheels"
PACKAGES = (
    "click",
    "defusedxml",
    "hypothesis",
    "isal",
    "ismrmrd",
    "nvidia-ml-py",
    "platformdirs",
    "psutil",
    "pydantic",
    "pytest",
    "setuptools",
    "threadpoolctl",
)
LARGE = ("numpy", "scipy", "h5py")
PLATFORMS = ("manylinux_2_28", "manylinux_2_27", "manylinux_2_17", "manylinux2014")


def download(folder: Path, python: str, machine: str, further: list[str]) -> None:
    for wheel in folder.glob("*.whl"):  # Two versions of one package would stop the installation.
        wheel.unlink()
    platforms = [word for name in PLATFORMS for word in ("--platform", f"{name}_{machine}")]
    _pip(
        "download",
        "--only-binary",
        ":all:",
        "--python-version",
        python,
        *platforms,
        "--dest",
        folder,
        *PACKAGES,
        *further,
    )
    for wheel in folder.glob("*.whl"):
        if wheel.name.partition("-")[0] in set(LARGE) - set(further):
            wheel.unlink()


def install(wheels: Path, folder: Path) -> Path:
    """Install this checkout and the ``wheels`` into a new folder within ``folder``, and return that."""
    source, site = folder / "source", folder / "site"
    for name in ("runtime", "gadgets", "train", "export"):  # A build in the checkout would leave files there.
        shutil.copytree(CHECKOUT / name, source / name)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(CHECKOUT / name, source)
    _pip(
        "install",
        "--no-index",
        "--find-links",
        wheels,
        "--no-deps",
        "--no-compile",
        "--target",
        site,
        source,
        *wheels.glob("*.whl"),
    )
    return site


def _pip(*arguments: object) -> None:
    if subprocess.run([sys.executable, "-m", "pip", "--quiet", *map(str, arguments)], check=False).returncode:
        sys.exit("pip failed")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("packages", nargs="*", help="Further packages.")
    parser.add_argument("--python", default="3.12", help="That machine's version of Python.")
    parser.add_argument("--machine", default="x86_64", help="Its processor.")
    parser.add_argument("--wheels", type=Path, default=WHEELS, help="The folder whose wheels are replaced.")
    options = parser.parse_args()
    download(options.wheels, options.python, options.machine, options.packages)
    print(f"{sum(wheel.stat().st_size for wheel in options.wheels.glob('*.whl')) / 1e6:.0f} MB in {options.wheels}")
