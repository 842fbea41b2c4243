import os
from pathlib import Path

import pytest
from hypothesis import settings
from serving import serve
from support import simulate

from flowinfer.runtime import reconstruct
from flowinfer.runtime.engines.model import has_gpu
from flowinfer.runtime.readers.mrd_hdf5 import write_hdf5
from flowinfer.train.simulation.protocol import Pattern

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    # The workers of a parallel run share the cores already, and PyTorch's idle threads spin.
    if config.getoption("numprocesses", None):
        os.environ["OMP_NUM_THREADS"] = "1"


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests that take minutes")


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and not item.config.getoption("--slow"):
        pytest.skip("slow; add --slow")
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(scope="session")
def full():
    """Small, oblique, off centre and fully sampled."""
    return simulate(matrix=(12, 20, 7), frames=3, pattern=Pattern.FULL, rate=1)[0]


@pytest.fixture(scope="session")
def clean(full):
    return reconstruct(full)


@pytest.fixture(scope="session")
def test_data():
    if not (folder := os.environ.get("FLOWINFER_TEST_DATA")):
        pytest.skip("FLOWINFER_TEST_DATA is not set")
    return Path(folder)


@pytest.fixture(scope="session")
def scan():
    """Small, oblique and undersampled, so that it goes through the model."""
    return simulate(matrix=(4, 24, 10), frames=6, rate=5)[0]


@pytest.fixture(scope="session")
def result(scan):
    return reconstruct(scan)


@pytest.fixture(scope="session")
def scan_file(scan, tmp_path_factory):
    path = tmp_path_factory.mktemp("input") / "scan.h5"
    write_hdf5(scan, path)
    path.chmod(0o444)
    return path


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    with serve(tmp_path_factory.mktemp("server"), "--idle-seconds", 3) as running:
        yield running
