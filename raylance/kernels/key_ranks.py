"""Number the distinct keys of an array, and deal its rows into key ranges."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyroaring import BitMap

from raylance.kernels.arrays import Array, bitmap_of
from raylance.kernels.merge_runs import merged_order
from raylance.kernels.total_order import TotalOrderKey, count_below, first_descent, total_order_keys

_Codes = tuple[Array, int, Array | None]
"""A code for each row, a bound on them, and the codes by key unless that is their own order."""


def rank(values: pa.Array) -> tuple[pa.Array, Array]:
    """The distinct values in Lance's order, null first, and each row's place among them."""
    if values.null_count:
        distinct, valid_ranks = rank(values.drop_null())
        ranks = np.zeros(len(values), np.uint32)
        ranks[values.is_valid().to_numpy(zero_copy_only=False)] = valid_ranks + 1
        return pa.concat_arrays([pa.nulls(1, values.type), distinct]), ranks
    keys = total_order_keys(values)
    codes, code_count, in_order = _narrow_codes(keys) or _hashed_codes(keys)
    examples = np.full(code_count, -1, np.int32)
    examples[codes] = np.arange(len(codes), dtype=np.int32)
    order = np.flatnonzero(examples >= 0) if in_order is None else in_order
    places = np.empty(code_count, np.uint32)
    places[order] = np.arange(len(order))
    return values.take(examples[order]), places.take(codes)


def _narrow_codes(keys: pa.Array) -> _Codes | None:
    """Integers that lie close together need neither hashing nor sorting."""
    if keys.type != pa.int64() or not len(keys):
        return None
    numbers = keys.to_numpy()
    least = int(numbers.min())
    span = int(numbers.max()) - least + 1
    return (numbers - least, span, None) if span <= 2 * len(numbers) else None


def _hashed_codes(keys: pa.Array) -> _Codes:
    encoded = pc.dictionary_encode(keys)
    return encoded.indices.to_numpy(), len(encoded.dictionary), merged_order(encoded.dictionary)


def deal(values: pa.Array, splitters: Sequence[TotalOrderKey], first_row: int = 0) -> list[BitMap]:
    """The rows of each range. A splitter is a range's least key; nulls belong to the first."""
    order = None if first_descent(values) is None else np.argsort(rank(values)[1])
    ascending = values if order is None else values.take(order)
    keys = total_order_keys(ascending[values.null_count :])
    cuts = [values.null_count + count_below(keys, key, or_equal=False) for key in splitters]
    spans = pairwise([0, *cuts, len(values)])
    if order is None:
        return [BitMap(range(first_row + start, first_row + stop)) for start, stop in spans]
    return [bitmap_of(first_row + order[start:stop]) for start, stop in spans]
