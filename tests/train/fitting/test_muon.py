import torch

from flowinfer.train.fitting.muon import Muon


def test_each_kernel_moves_by_the_orthogonal_part_of_its_own_gradient():
    rng, shapes = torch.Generator().manual_seed(0), [(6, 4, 3, 3), (5, 9, 1, 1), (6, 4, 3, 3)]
    kernels = [torch.zeros(shape) for shape in shapes]
    for kernel, size in zip(kernels, (1e-3, 1, 1e3), strict=True):
        kernel.grad = size * torch.randn(kernel.shape, generator=rng)
    Muon(kernels, lr=1).step()
    for kernel in kernels:
        left, _, right = torch.linalg.svd(kernel.grad.flatten(1), full_matrices=False)
        in_its_basis = left.T @ -kernel.flatten(1) @ right.T
        torch.testing.assert_close(in_its_basis, in_its_basis.diag().clamp(0.65, 1.25).diag(), atol=1e-3, rtol=0)
