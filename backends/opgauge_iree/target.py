"""What a target and a device must supply."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from opgauge import Inputs, Kernel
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

    @property
    def foreign_flags(self) -> tuple[str, ...]:
        """For a user's module, whose schedule the compiler chooses."""
        return self.flags


Binaries = Callable[[Program], bytes]


class Device(ABC):
    """Something to run on."""

    target: Target
    description: str
    is_software = False  # a GPU that is emulated

    @property
    @abstractmethod
    def runtime(self) -> "Runtime": ...

    def failure(self) -> str | None:
        """Why it has stopped working since it was opened, if it has."""
        return None

    @abstractmethod
    def load(self, plan: Plan) -> Kernel:
        """A kernel for the arrays that the plan was made for, or others laid out alike."""
