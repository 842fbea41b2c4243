import pytest
import torch

from flowinfer.train.fitting import gradients


@pytest.fixture
def one_core(monkeypatch):
    """Tiny models train fastest in one thread, with no process that makes their examples."""
    monkeypatch.setattr(gradients, "core_count", lambda: 1)
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)
