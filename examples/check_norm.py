import torch

import opgauge


def layer_norm(x):
    return torch.nn.functional.layer_norm(x, x.shape[-1:])


def fused_norm(x):  # It takes the variance in one pass, which cancels when the mean is large.
    mean = x.mean(-1, keepdim=True)
    return (x - mean) * torch.rsqrt((x * x).mean(-1, keepdim=True) - mean * mean + 1e-5)


torch.manual_seed(0)
x = torch.randn(32, 768)
torch.testing.assert_close(fused_norm(x), layer_norm(x))  # This passes.
opgauge.check(fused_norm, layer_norm, (x,))  # This doesn't.
