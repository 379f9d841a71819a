"""Runs `opgauge bench` on iree-cpu, as users call it, and on the peers. `headline` and random_shapes.py use this."""

import argparse
import os
import subprocess
import sys

from opgauge.machine import cpu_flags
from opgauge.run.catalog import Catalog

LAYER_PEERS = ("torch", "jax", "xnnpack", "ggml", "onnxruntime")
PEERS = (*LAYER_PEERS, "faiss", "simsimd", "plain-numpy")

# Each library's own switch. A library has several where it bundles others.
AVX2 = {
    "ATEN_CPU_CAPABILITY": "avx2",  # PyTorch
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "OPENBLAS_CORETYPE": "Haswell",  # in NumPy and Faiss
    "NPY_DISABLE_CPU_FEATURES": "X86_V4 AVX512_ICL AVX512_SPR",
    "FAISS_SIMD_LEVEL": "AVX2",
    "XLA_FLAGS": f"{os.environ.get('XLA_FLAGS', '')} --xla_cpu_max_isa=AVX2".strip(),
    "OPGAUGE_SIMSIMD_DISABLE": "skylake ice genoa sapphire turin sierra",
}
NOT_HELD = (
    "ONNX Runtime, XNNPACK and the libraries that XLA calls have no switch, and ggml has one only when it is built. "
    "They use AVX-512 and VNNI where the host has them."
)


def parser(description):
    made = argparse.ArgumentParser(description=description, epilog="Other options go to bench.", allow_abbrev=False)
    made.add_argument("--avx2", action="store_true", help=f"hold our kernels and the peers to AVX2. {NOT_HELD}")
    made.add_argument("--int8", action="store_true", help="let our kernels round activations to 8 bits, as ggml does")
    return made


def our_backend(arguments):
    """Its label in reports, where options are in alphabetical order."""
    options = ["precision=int8"] * arguments.int8 + ["target=x86-64-v3"] * arguments.avx2
    return f"iree-cpu:{','.join(options)}" if options else "iree-cpu"


def peers_of(ops, peers=PEERS):
    """For each operation, the peers that have it, since bench refuses a named backend that doesn't."""
    catalog = Catalog.load()
    found = catalog.backends(peers, [catalog.operations[op] for op in ops])
    return {op: [source.label for source, backend in found.items() if op in backend.ops] for op in ops}


def bench(arguments, peers, words):
    """Gives the exit status."""
    ours = our_backend(arguments)
    backends = [word for name in (ours, *peers) for word in ("--backend", name)]
    command = [sys.executable, "-m", "opgauge", "bench", *backends, "--as-called", ours, *words]
    status = subprocess.run(command, env=os.environ | (AVX2 if arguments.avx2 else {})).returncode
    if arguments.avx2 and {"avx512f", "avx_vnni"} & {*cpu_flags()}:
        print(NOT_HELD, flush=True)
    return status
