"""opgauge tells a kernel author whether a kernel is right, why not, and how fast it is."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from opgauge.adapters.tensors import TensorBackend, TensorKernel
    from opgauge.backend import Backend, FunctionBackend, Kernel
    from opgauge.bench.asv_suite import asv_suite
    from opgauge.checking.api import check
    from opgauge.checking.locate import locate
    from opgauge.contract import Contract, implements
    from opgauge.direct import kernel
    from opgauge.dtypes import DTYPES, Array, DType, float_format, round_to
    from opgauge.errors import Mismatch, SetupError
    from opgauge.files import write_atomically
    from opgauge.formats import BLOCK_FORMATS, BlockFormat, ElementFormat
    from opgauge.hooks import hookimpl
    from opgauge.judge.distortion import DistortionStats
    from opgauge.judge.reference import Reference, evaluate_reference
    from opgauge.judge.summation import CascadedSum
    from opgauge.machine import cpu_count, cpu_name
    from opgauge.rounding.formula import formulas
    from opgauge.rounding.levels import Precision
    from opgauge.spec.model import Attributes, Inputs, Operation

__all__ = [
    "BLOCK_FORMATS",
    "DTYPES",
    "Array",
    "Attributes",
    "Backend",
    "BlockFormat",
    "CascadedSum",
    "Contract",
    "DType",
    "DistortionStats",
    "ElementFormat",
    "FunctionBackend",
    "Inputs",
    "Kernel",
    "Mismatch",
    "Operation",
    "Precision",
    "Reference",
    "SetupError",
    "TensorBackend",
    "TensorKernel",
    "asv_suite",
    "check",
    "cpu_count",
    "cpu_name",
    "evaluate_reference",
    "float_format",
    "formulas",
    "hookimpl",
    "implements",
    "kernel",
    "locate",
    "round_to",
    "write_atomically",
]

_HOMES = (
    "errors",
    "machine",
    "files",
    "hooks",
    "formats",
    "dtypes",
    "spec.model",
    "rounding.levels",
    "contract",
    "rounding.formula",
    "backend",
    "judge.reference",
    "judge.summation",
    "judge.distortion",
    "adapters.tensors",
    "direct",
    "bench.asv_suite",
    "checking.api",
    "checking.locate",
)


def __getattr__(name: str) -> Any:
    """Names load on first use, since pytest imports this package in every project that has it installed."""
    if name in __all__:
        for home in _HOMES:
            if name in (found := vars(importlib.import_module(f"opgauge.{home}"))):
                return globals().setdefault(name, found[name])
    raise AttributeError(f"module 'opgauge' has no attribute {name!r}")
