"""Mixed precision for training."""

import torch
from torch import Tensor


def mixed_precision(like: Tensor, wanted: bool) -> torch.autocast:
    """Compute in bfloat16, unless ``like`` is on a CPU that would only emulate it, many times more slowly."""
    is_native = like.is_cuda or any(has for name, has in torch.cpu.get_capabilities().items() if "bf16" in name)
    return torch.autocast(like.device.type, torch.bfloat16, enabled=wanted and is_native)
