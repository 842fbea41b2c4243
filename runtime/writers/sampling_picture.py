"""A picture of which k-space points were acquired."""

import numpy as np
from PIL import Image

from flowinfer.runtime.data.sampling import Sampling


def sampling_picture(sampling: Sampling) -> tuple[Image.Image, str]:
    """Return a picture of the first encoding's sampling, and its caption."""
    mask = sampling.mask[0]
    if mask.shape[1] == 1:
        shares, caption = mask[:, 0], "Sampling: lines across, frames down"
    else:
        counts = np.sqrt(mask.sum(0) / mask.sum(0).max())
        grey_rule = np.full((2, mask.shape[2]), 0.4)
        shares = np.vstack([mask[0], grey_rule, counts])
        caption = "Sampling, ky across and kz down: the first frame, and below it all frames"
    return Image.fromarray((255 * shares).astype(np.uint8)), caption
