"""A product in TF32. A tensor core ignores the low 13 bits of each operand; clearing them does the same on a CPU."""

import torch

import opgauge

OPGAUGE_TORCH_DEVICE = "auto"


def _in_tf32(x):
    return (x.view(torch.int32) & ~0x1FFF).view(torch.float32)


@opgauge.implements("matmul", where="T == 'float32'", precision="tf32")
def product(a, b):
    return _in_tf32(a) @ _in_tf32(b)
