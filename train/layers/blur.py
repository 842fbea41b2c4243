"""Binomial smoothing in the plane."""

import torch
from torch import Tensor


class Blur:
    """Smooths the last two axes of images that are ``like`` these, by symmetric positive semi-definite matrices."""

    def __init__(self, like: Tensor) -> None:
        self._narrow = [self._matrix(size, like) for size in like.shape[-2:]]
        self._wide = [(matrix @ matrix) @ (matrix @ matrix) for matrix in self._narrow]

    @staticmethod
    def _matrix(size: int, like: Tensor) -> Tensor:
        index = torch.arange(size, device=like.device)
        distance = (index[:, None] - index).abs()
        neighbours = (distance == 1).to(like.dtype) / 4
        return neighbours + (distance == 0).to(like.dtype) * (1 - neighbours.sum(1))

    def __call__(self, images: Tensor, *, wide: bool = False) -> Tensor:
        """Smooth once, or four times if ``wide``."""
        rows, columns = self._wide if wide else self._narrow
        return rows @ (images @ columns)
