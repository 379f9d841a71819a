import gc
import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from hypothesis import settings

from support import has_device, require

os.environ["OMP_WAIT_POLICY"] = "passive"  # PyTorch's idle threads would spin, and slow the other tests.

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=150)
settings.register_profile("thorough", settings.get_profile("seeded"), max_examples=3000)
settings.load_profile("seeded")


class Project:
    """A user's folder, and the command line run in it."""

    def __init__(self, path):
        self.path = path

    def write(self, name, text):
        path = self.path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else textwrap.dedent(text).lstrip("\n").encode())
        return path

    def command(self, *words, status=0, python=sys.executable, **options):
        done = subprocess.run(
            [python, "-m", "opgauge", *map(str, words)], cwd=self.path, capture_output=True, text=True, **options
        )
        assert done.returncode == status, (done.stdout + done.stderr)[-6000:]
        return done.stdout + done.stderr

    def install_plugin(self, name, source):
        """Gives the environment in which it is installed."""
        self.write(f"site/{name}.py", source)
        self.write(f"site/{name}-1.dist-info/METADATA", f"Name: {name}\nVersion: 1\n")
        self.write(f"site/{name}-1.dist-info/entry_points.txt", f"[opgauge]\n{name} = {name}\n")
        paths = [str(self.path / "site"), *filter(None, [os.environ.get("PYTHONPATH")])]
        return os.environ | {"PYTHONPATH": os.pathsep.join(paths)}

    def sweep(self, *words, **options):
        return self.run(*words, command="sweep", **options)

    def run(self, *words, status=0, command="run", **options):
        """`opgauge run`. Gives its JSON, with what it printed under "text"."""
        text = self.command(command, *words, "--json", "results.json", status=status, **options)
        return self.read_json("results.json") | {"text": text}

    def read_json(self, name):
        def refuse(constant):
            raise AssertionError(f"{constant} is not strict JSON")

        return json.loads((self.path / name).read_text(), parse_constant=refuse)


@pytest.fixture
def project(tmp_path):
    return Project(Path(tmp_path))


@pytest.fixture
def vulkan():
    require(has_device("vulkan"), "a Vulkan device")
    yield
    gc.collect()  # an open llvmpipe device keeps a core busy


@pytest.fixture(params=["vulkan", "cuda"])
def gpu(request):
    """The name of each GPU backend that can run here."""
    if request.param == "vulkan":
        request.getfixturevalue("vulkan")
    elif not has_device("cuda"):
        pytest.skip("needs an NVIDIA GPU")
    return f"iree-{request.param}"
