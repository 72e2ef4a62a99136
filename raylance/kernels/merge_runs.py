"""Moved to `raylance.kernels.key_sort`."""

from raylance.kernels.key_sort import merged_order

__all__ = ["merged_order"]
