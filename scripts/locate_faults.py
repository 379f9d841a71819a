"""Tries `opgauge.locate` on a real language model with planted faults. It needs `pip install transformers`."""

import contextlib
import copy
import tempfile
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import opgauge

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = "A kernel that is fast but wrong is of no use to anyone, so measure twice."


class RmsNorm(torch.nn.Module):
    """Right with the defaults, though it rounds in other places than the model's own."""

    def __init__(self, original, correction=0):
        super().__init__()
        self.weight = original.weight
        self.epsilon = original.variance_epsilon
        self.correction = correction

    def forward(self, hidden_states):
        x = hidden_states.float()
        mean_square = (x * x).sum(-1, keepdim=True) / (x.shape[-1] - self.correction)
        return (x / torch.sqrt(mean_square + self.epsilon) * self.weight.float()).to(hidden_states.dtype)


class Sigmoidal(torch.nn.Module):
    """SiLU if the slope is 1."""

    def __init__(self, slope=1.0):
        super().__init__()
        self.slope = slope

    def forward(self, x):
        return (x.float() * torch.sigmoid(self.slope * x.float())).to(x.dtype)


def right_variant(good, dtype):
    """Every norm and activation is written in another way, and attention runs step by step."""
    model = copy.deepcopy(good).to(dtype)
    model.set_attn_implementation("eager")
    for layer in model.model.layers:
        layer.input_layernorm = RmsNorm(layer.input_layernorm)
        layer.post_attention_layernorm = RmsNorm(layer.post_attention_layernorm)
        layer.mlp.act_fn = Sigmoidal()
    return model


def variants(good):
    yield "a right variant in bfloat16", right_variant(good, torch.bfloat16)
    model = copy.deepcopy(good)
    layer = model.model.layers[17]
    layer.post_attention_layernorm = RmsNorm(layer.post_attention_layernorm, correction=1)
    yield "a norm that divides by n - 1", model
    model = copy.deepcopy(good).bfloat16()
    model.model.layers[9].mlp.act_fn = Sigmoidal(1.02)
    yield "SiLU with a slope of 1.02, in bfloat16", model


def main():
    torch.set_num_threads(1)
    good = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32, use_kernels=False).eval()
    tokens = AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt").input_ids
    for words, suspect in variants(good):
        started = time.process_time()
        table = opgauge.locate(good, suspect, (tokens,))
        print(f"{words}: {time.process_time() - started:.1f} s of CPU time for {tokens.numel()} tokens")
        print(*str(table).splitlines()[-5:], sep="\n", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):  # for the replay files
        main()
