"""A Python file of functions named after operations, as a backend."""

from collections.abc import Mapping
from pathlib import Path

from opgauge.backend import Backend, FunctionBackend
from opgauge.errors import SetupError, unknown
from opgauge.spec.functions import describe_exception, import_file


class KernelFile(FunctionBackend):
    """A function called `OP__NAME` is a variant: it runs as the backend `FILE.py:variant=NAME`."""

    def variants(self) -> list[str]:
        names = [name.partition("__") for name, value in self.functions.items() if callable(value)]
        return list(dict.fromkeys(variant for op, _, variant in names if op and variant))

    def configure(self, options: Mapping[str, str]) -> Backend:
        for key, value in options.items():
            if key != "variant":
                raise SetupError(unknown("option of a kernel file", key, ["variant"]))
            if value not in self.variants():
                raise SetupError(unknown("variant", value, self.variants()))
        suffix = f"__{options['variant']}"
        chosen = {name.removesuffix(suffix): f for name, f in self.functions.items() if name.endswith(suffix)}
        return KernelFile(self.name, chosen)


def load_kernel_file(path: Path) -> Backend:
    try:
        backend = KernelFile(path.stem, vars(import_file(path)))
    except (Exception, SystemExit) as error:
        raise SetupError(f"{path} can't be imported: {describe_exception(error)}") from error
    if (beside := path.with_suffix(".expected.yaml")).exists():
        backend.expected_failures = beside
    return backend
