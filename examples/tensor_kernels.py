"""A kernel file that gets PyTorch tensors, as a Triton kernel or a CUDA extension needs."""

import torch

OPGAUGE_TORCH_DEVICE = "auto"  # or "cuda", "cpu"


def l2_normalize(x, *, axis, epsilon, out):
    wide = x.float()
    out.copy_(wide * torch.rsqrt(wide.square().sum(axis, keepdim=True) + epsilon))
