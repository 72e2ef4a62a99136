"""Keeps a long-lived process from holding on to memory that it has freed."""

import ctypes
import sys

import pyarrow as pa


def return_freed_memory() -> None:
    """glibc keeps what each of Lance's many threads has freed: a gigabyte over a long job."""
    pa.default_memory_pool().release_unused()
    if trim := sys.platform == "linux" and getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
