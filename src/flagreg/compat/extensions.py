"""Builds C++ against the installed torch, once for all processes."""

import fcntl
import hashlib
import importlib.util
import os
import shlex
import subprocess
import sys
import sysconfig
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from flagreg import files, progress

_TORCH = Path(torch.__file__).parent


def default_folder() -> Path:
    caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("TORCH_EXTENSIONS_DIR") or caches / "torch_extensions", "flagreg")


class Extension:
    """A shared object. Its name is a hash of what it is built from, so it is never stale."""

    def __init__(self, source: Path, options: Sequence[str], folder: Path | None = None) -> None:
        abi = f"-D_GLIBCXX_USE_CXX11_ABI={torch.compiled_with_cxx11_abi():d}"
        self._options = ["-shared", "-fPIC", "-fno-access-control", abi, *options]
        self._source, self._compiler = source, shlex.split(os.environ.get("CXX") or "c++")
        texts = [path.read_bytes() for path in (source, *sorted(source.parent.glob("*.h")))]
        stack = torch.__version__, torch.version.git_version, sysconfig.get_config_var("SOABI")
        name = hashlib.sha256(repr((self._options, texts, stack)).encode()).hexdigest()[:16]
        self.path = (folder or default_folder()) / f"{source.stem}-{name}.so"
        self._given = source, options
        compiler = hashlib.sha256(repr(self._compiler).encode()).hexdigest()[:8]
        self._refusal = self.path.with_suffix(f".{compiler}.log")

    def ready(self, *, retry: bool = False) -> Path:
        """Builds it if it is missing or damaged, and returns its path. Raises `OSError`.

        A compiler's refusal is remembered until a `retry`, or each start would wait for it again.
        """
        if not self.is_built():
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.with_suffix(".lock").open("w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                if retry:
                    self._refusal.unlink(missing_ok=True)
                if not self.is_built():
                    self._build()
        return self.path

    def load(self, name: str, *, retry: bool = False) -> Any:
        """Imports it from its folder, or else builds it in the default one. Raises `OSError`."""
        path = self.path if self.is_built() else Extension(*self._given).ready(retry=retry)
        if name not in sys.modules:  # its state is the process's
            spec = importlib.util.spec_from_file_location(name, path)
            assert spec is not None
            assert spec.loader is not None
            try:
                spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
            except ImportError as error:
                raise OSError(str(error)) from None
            sys.modules[name] = module
        return sys.modules[name]

    def is_built(self) -> bool:
        """Whether it is whole. Loading a truncated library would kill the process."""
        with suppress(OSError):
            return self.path.with_suffix(".sha256").read_bytes() == files.digest(self.path).encode()
        return False

    def copy_to(self, folder: Path) -> None:
        for path in (self.path, self.path.with_suffix(".sha256")):
            files.replace(folder / path.name, path.read_bytes())

    def _build(self) -> None:
        if self._refusal.exists():
            raise self._refused()
        folders = (_TORCH / "include", _TORCH / "include/torch/csrc/api/include")
        includes = [f"-I{folder}" for folder in (*folders, sysconfig.get_path("include"))]
        command = [*self._compiler, str(self._source), *includes, *self._options]
        command += [f"-L{_TORCH / 'lib'}", "-ltorch_cpu", "-lc10"]
        draft = self.path.with_suffix(".tmp")
        with progress.shown(f"building {self._source.name}, once for this torch"):
            done = subprocess.run([*command, "-o", draft], capture_output=True)
        if b"error" in done.stderr and done.returncode:
            files.replace(self._refusal, done.stderr)
            raise self._refused()
        if done.returncode:
            raise OSError(f"{command[0]} exited with status {done.returncode}")
        files.replace(self.path.with_suffix(".sha256"), files.digest(draft).encode())
        draft.replace(self.path)

    def _refused(self) -> OSError:
        lines = self._refusal.read_text(errors="replace").splitlines()
        first = next((line for line in lines if "error" in line), "")
        return OSError(f"{first} (the compiler's output is in {self._refusal})")
