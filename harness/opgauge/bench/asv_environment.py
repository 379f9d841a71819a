"""An asv plugin: check each commit out, and measure it with the Python that is running asv.

A repository of kernel files has no package to build, and its dependencies are installed already.
"""

import shutil
import sys
from pathlib import Path
from typing import Any

from asv.environment import Environment


class CurrentPython(Environment):  # type: ignore[misc]
    tool_name = "opgauge"

    def __init__(self, conf: Any, python: str, requirements: Any, tagged_env_vars: Any) -> None:
        self._requirements = requirements  # asv reads this before it sets it
        super().__init__(conf, python, requirements, tagged_env_vars)

    def _setup(self) -> None:
        Path(self._path).mkdir(parents=True, exist_ok=True)

    def find_executable(self, executable: str) -> str:
        return sys.executable if executable == "python" else shutil.which(executable) or executable

    def run(self, args: list[str], **keywords: Any) -> Any:
        return self.run_executable("python", args, **keywords)
