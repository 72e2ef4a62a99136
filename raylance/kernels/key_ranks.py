"""Moved to `raylance.kernels.key_sort`."""

from raylance.kernels.key_sort import deal, rank

__all__ = ["deal", "rank"]
