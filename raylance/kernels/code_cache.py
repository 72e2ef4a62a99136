"""Keeps compiled kernels: in numba's cache for this CPU, or precompiled for any of its family.

numba's own cache does not suit an image. It is keyed by the CPU's model, in some releases by the
times of source files, which layers round, and it is not even read from a read-only folder.
"""

import hashlib
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba
from llvmlite import binding
from numba.core.caching import FunctionCache, IndexDataCacheFile, NullCache
from numba.core.compiler import CompileResult

_X86_64_V3 = ("avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe")
_is_precompiling = False


def precompiled_folder() -> Path:
    default = Path(__file__).with_name("__pycache__") / "precompiled"
    return Path(os.environ.get("RAYLANCE_KERNELS_DIR") or default).expanduser()


@cache
def portable_cpus() -> tuple[str, ...]:
    """LLVM's names for the baselines that this CPU can run, the best first."""
    with suppress(RuntimeError):  # LLVM cannot tell on every system
        features = binding.get_host_cpu_features()
        if all(map(features.get, _X86_64_V3)):
            return "x86-64-v3", "generic"
    return ("generic",)


def start_precompiling() -> None:
    """From now on, compile each kernel and save it as precompiled, for numba's target."""
    global _is_precompiling
    assert numba.config.CPU_NAME in portable_cpus()
    _is_precompiling = True


class CodeCache(NullCache):  # type: ignore[misc]
    """One kernel's code. It ignores I/O errors: a disk may be full, or a file another user's."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._name = f"{function.__module__}.{function.__name__}"
        self._own = NullCache()
        with suppress(RuntimeError):  # numba found no folder that it can write to
            self._own = FunctionCache(function)

    def load_overload(self, signature: Any, context: Any) -> Any:
        if _is_precompiling:
            return None
        with suppress(OSError):
            if own := self._own.load_overload(signature, context):
                return own
        for cpu in portable_cpus():
            with suppress(OSError):
                if saved := self._precompiled().load((signature, _target(cpu))):
                    context.refresh()
                    return CompileResult._rebuild(context, *saved)
        return None

    def save_overload(self, signature: Any, result: Any) -> None:
        if _is_precompiling:
            self._precompiled().save((signature, _target(numba.config.CPU_NAME)), result._reduce())
            return
        with suppress(OSError):
            self._own.save_overload(signature, result)

    def _precompiled(self) -> Any:
        name = f"{self._name}.{sys.implementation.cache_tag}"
        return IndexDataCacheFile(str(precompiled_folder()), name, _digest_of_sources())


def _target(cpu: str) -> tuple[str, str]:
    return binding.get_process_triple(), cpu


@cache
def _digest_of_sources() -> str:
    """Of all kernels, since their code includes that of the intrinsics and kernels they call."""
    sources = sorted(Path(__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()
