"""Every program for one target in one file, for a machine that has IREE's runtime but not its compiler."""

import io
import json
import zipfile
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from opgauge import SetupError, cpu_count, write_atomically
from opgauge_iree import cache
from opgauge_iree.plan import Program
from opgauge_iree.target import Target

FORMAT = 1
_MANIFEST = "manifest.json"


def write_bundle(path: Path, backend: str, target: Target, programs: Iterable[Program]) -> int:
    """Returns how many programs it holds."""
    unique = list(dict.fromkeys(programs))
    manifest = {"format": FORMAT, "backend": backend, "target": target.name, "fingerprint": cache.fingerprint()}
    with (
        zipfile.ZipFile(content := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive,
        ThreadPoolExecutor(cpu_count()) as pool,
    ):
        archive.writestr(_MANIFEST, json.dumps(manifest))
        for program, binary in zip(unique, pool.map(lambda p: cache.compiled(target, p), unique), strict=True):
            archive.writestr(f"{program.name}.vmfb", binary)
    write_atomically(path, content.getvalue())
    return len(unique)


class Bundle:
    def __init__(self, path: Path, backend: str) -> None:
        self.path = path
        try:
            with zipfile.ZipFile(path) as archive:  # reading checks each member's CRC
                self._members = {name: archive.read(name) for name in archive.namelist()}
            manifest = json.loads(self._members[_MANIFEST])
            if manifest["format"] != FORMAT or manifest["fingerprint"] != cache.fingerprint():
                raise SetupError(
                    f"{path} is stale: it was made by another version of opgauge or IREE; run `opgauge compile` again"
                )
            if manifest["backend"] != backend:
                raise SetupError(f"{path} is for {manifest['backend']}, not {backend}")
            self.target: str = manifest["target"]
        except OSError as error:
            raise SetupError(f"{path}: {error.strerror or f'it is damaged: {error}'}") from None
        except SetupError:
            raise
        except Exception as error:  # A damaged header can name any compression, each with errors of its own.
            raise SetupError(f"{path} is not a bundle, or it is damaged: {error}") from None

    def binary(self, program: Program) -> bytes:
        if (name := f"{program.name}.vmfb") not in self._members:
            raise SetupError(f"{self.path} has no {program.name}; compile it again without --op or --dtype")
        return self._members[name]
