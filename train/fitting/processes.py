"""The processes of a run: joining them under torchrun, and stopping them together.

``DistributedDataParallel`` is not used. It averages what one ``backward`` of a module's ``forward`` leaves in
``.grad``, whereas each example's gradient is taken here by ``torch.autograd.grad``, which it does not support, in a
thread of its own and is clipped before the sum. What remains of its job is the one call in ``mean_over_processes``.
"""

import math
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, distributed

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
SHARED_MEMORY = 0.9
"""The share of a GPU's memory that its processes divide among them. CUDA itself needs the rest."""


@contextmanager
def process_group() -> Iterator[tuple[int, torch.device]]:
    """This process's rank and device. Under torchrun it joins the others, unless it has done so already.

    Where a machine has more processes than GPUs, they share them, and one's kernels fill the gaps between another's.
    """
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    device = torch.device(f"cuda:{int(os.environ.get('LOCAL_RANK', 0)) % gpus}" if gpus else "cpu")
    if distributed.is_initialized() or not distributed.is_torchelastic_launched():
        yield distributed.get_rank() if distributed.is_initialized() else 0, device
        return
    sharers = math.ceil(int(os.environ["LOCAL_WORLD_SIZE"]) / gpus) if gpus else 0
    if gpus:
        torch.cuda.set_device(device)
    if sharers > 1:  # Otherwise the memory that one keeps in reserve would be missing for another.
        torch.cuda.set_per_process_memory_fraction(SHARED_MEMORY / sharers, device)
    # NCCL refuses two processes on one GPU.
    distributed.init_process_group("nccl" if sharers == 1 else "gloo", device_id=device if sharers == 1 else None)
    try:
        yield distributed.get_rank(), device
    finally:
        distributed.destroy_process_group()


def mean_over_processes(*tensors: Tensor) -> list[Tensor]:
    """Each tensor averaged over the processes of a torchrun, in one exchange."""
    if not distributed.is_initialized():
        return list(tensors)
    joined = torch.cat([tensor.flatten() for tensor in tensors])
    exchanged = joined.cpu() if distributed.get_backend() == "gloo" else joined
    distributed.all_reduce(exchanged)
    parts = (exchanged.to(joined.device) / distributed.get_world_size()).split([tensor.numel() for tensor in tensors])
    return [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]


@contextmanager
def deferred_stop(device: torch.device) -> Iterator[Callable[[], bool]]:
    """Hold Ctrl-C and SIGTERM back until the block ends, so that no step is left half done. A second one acts at once.

    It yields a function that says whether any process of the run has been asked to stop.
    """
    received: list[int] = []
    is_main = threading.current_thread() is threading.main_thread()
    earlier = {number: signal.getsignal(number) for number in STOP_SIGNALS if is_main}

    def release() -> None:
        for number, handler in earlier.items():
            signal.signal(number, handler)

    def hold(number: int, frame: object) -> None:
        received.append(number)
        # torchrun repeats a terminal's signal to its processes, and kills them itself if they linger.
        if not distributed.is_initialized():
            release()

    def is_asked() -> bool:
        return bool(mean_over_processes(torch.tensor(float(len(received)), device=device))[0])

    for number, handler in earlier.items():
        if handler is not signal.SIG_IGN:
            signal.signal(number, hold)
    try:
        yield is_asked
    finally:
        release()
    if received:
        signal.raise_signal(received[0])
