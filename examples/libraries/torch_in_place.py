"""PyTorch's SiLU, written over its input."""

import torch

import opgauge

OPGAUGE_TORCH_DEVICE = "auto"


@opgauge.implements("silu", in_place={"y": "x"})
def silu_(x):
    torch.nn.functional.silu(x, inplace=True)
