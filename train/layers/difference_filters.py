"""First filters for CLEAR, from which training needs far fewer steps than from random ones."""

import torch
from torch import Tensor

TAPS = {"0": (0.0, 1.0, 0.0), "s": (0.0, 1.0, 1.0), "1": (0.0, -1.0, 1.0), "2": (-1.0, 2.0, -1.0)}
"""Along one axis, these do nothing, sum two neighbours, and take the first and the second difference."""
ORDERS = {
    "xzy": ("200", "020", "002", "011"),
    "tzy": ("1ss", "11s", "1s1", "200"),
    "xty": ("11s", "s11", "s2s", "111"),
    "xtz": ("11s", "s11", "s2s", "111"),
}
"""Each filter's taps along the three axes of its branch. This was the best of some twenty sets on the aorta phantom.
Plain first differences flatten a vessel's profile and its pulse, so most are mixed or of second order."""


def difference_filters(branch: str) -> Tensor:
    """Return ``(4, 1, 3, 3, 3)``, each with a norm of 1."""
    kernels = torch.stack(
        [torch.einsum("d,h,w->dhw", *(torch.tensor(TAPS[order]) for order in orders)) for orders in ORDERS[branch]]
    )
    return (kernels / kernels.square().sum((1, 2, 3), keepdim=True).sqrt())[:, None]
