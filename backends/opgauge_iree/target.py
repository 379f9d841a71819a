"""What a target and a device must supply."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from opgauge import DType, Inputs, Kernel
from opgauge_iree.plan import Plan, Program

if TYPE_CHECKING:
    from opgauge_iree.runtime import Runtime


class Target(ABC):
    """Something to compile for. It needs no device."""

    name: str

    @property
    @abstractmethod
    def flags(self) -> tuple[str, ...]:
        """For the compiler."""

    @abstractmethod
    def module(self, program: Program) -> str:
        """The program's MLIR."""

    @abstractmethod
    def new_plan(self, names: Sequence[str], arrays: Inputs) -> Plan: ...


Binaries = Callable[[Program], bytes]


class Device(ABC):
    """Something to run on."""

    target: Target
    description: str
    is_software = False  # a GPU that is emulated

    @property
    @abstractmethod
    def runtime(self) -> "Runtime": ...

    def check_dtype(self, dtype: DType) -> None:  # noqa: B027 - most devices have every type
        """NotImplementedError, with the reason, if the device lacks it."""

    @abstractmethod
    def load(self, plan: Plan) -> Kernel:
        """A kernel for the arrays that the plan was made for, or others laid out alike."""
