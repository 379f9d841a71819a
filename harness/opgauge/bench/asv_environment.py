"""An asv plugin: check each commit out, and measure it with the Python that is running asv.

A repository of kernel files has no package to build, and its dependencies are installed already.
"""

import json
import os
import shutil
import sys
from pathlib import Path
from typing import Any

from asv.environment import Environment

from opgauge.bench.regressions import git

_STARTUP = Path(__file__).with_name("asv_startup")


class CurrentPython(Environment):  # type: ignore[misc]
    tool_name = "opgauge"

    def __init__(self, conf: Any, python: str, requirements: Any, tagged_env_vars: Any) -> None:
        self._requirements = requirements  # asv reads this before it sets it
        super().__init__(conf, python, requirements, tagged_env_vars)
        tree = git("-C", conf.repo if Path(conf.repo).is_dir() else ".", "rev-parse", "--show-toplevel")
        self._folders = [tree, str(Path(self._path, "project").absolute()), str(Path(conf.benchmark_dir).absolute())]

    def _setup(self) -> None:
        Path(self._path).mkdir(parents=True, exist_ok=True)

    def find_executable(self, executable: str) -> str:
        return sys.executable if executable == "python" else shutil.which(executable) or executable

    def run(self, args: list[str], **keywords: Any) -> Any:
        """Run a benchmark's process, in which the project's modules come from the checkout."""
        env = dict(keywords.pop("env", os.environ))
        given = env.get("ASV_PYTHONPATH", env.get("PYTHONPATH", "")).split(os.pathsep)
        folders = [_STARTUP, *(Path(folder).absolute() for folder in given if folder)]
        env["ASV_PYTHONPATH"] = os.pathsep.join(map(str, folders))  # asv passes only this on, as PYTHONPATH
        env["OPGAUGE_ASV_FOLDERS"] = json.dumps(self._folders)
        return self.run_executable("python", args, env=env, **keywords)
