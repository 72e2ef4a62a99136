"""Moved to `raylance.runtime.engine`."""

from raylance.runtime.engine import Job

__all__ = ["Job"]
