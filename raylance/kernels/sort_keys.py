"""The order of a BTREE's values, as one of two physical types: 64-bit integers, or bytes."""

import bisect
from typing import TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raylance.kernels.arrays import Array

Key: TypeAlias = int | bytes
"""One element of `sort_keys`."""

_AS_BYTES = {
    pa.string(): pa.binary(),
    pa.binary(): pa.binary(),
    pa.large_string(): pa.large_binary(),
    pa.large_binary(): pa.large_binary(),
}


def has_sort_keys(kind: pa.DataType) -> bool:
    types = pa.types
    if types.is_primitive(kind):
        return not (types.is_null(kind) or types.is_interval(kind))
    return kind in _AS_BYTES or types.is_decimal(kind) or types.is_fixed_size_binary(kind)


def sort_keys(values: pa.Array) -> pa.Array:
    """Keys that compare as Lance orders these values, none of which is null.

    Floats are in IEEE total order, so keys are equal only where values have the same bits.
    Strings and signed 64-bit values are not copied.
    """
    kind = values.type
    if kind in _AS_BYTES:
        return values.view(_AS_BYTES[kind])
    if pa.types.is_boolean(kind):
        return values.cast(pa.int64())
    if pa.types.is_fixed_size_binary(kind) and not pa.types.is_decimal(kind):
        return values.cast(pa.large_binary())
    width = kind.byte_width
    raw = np.frombuffer(values.buffers()[1] or b"", np.uint8)
    raw = raw[values.offset * width : (values.offset + len(values)) * width]
    if width > 8:
        return _wide_integer_keys(raw.reshape(-1, width))
    if pa.types.is_unsigned_integer(kind):
        return pa.array((raw.view(f"u{width}") ^ np.uint64(1 << 63)).view(np.int64))
    keys = raw.view(f"i{width}").astype(np.int64, copy=False)
    if pa.types.is_floating(kind):
        # The bits of a negative float grow as it falls.
        keys = keys ^ ((keys >> 63) & np.int64(2**63 - 1))
    return pa.array(keys)


def _wide_integer_keys(little_endian: Array) -> pa.Array:
    rows, width = little_endian.shape
    digits = little_endian[:, ::-1].copy()
    digits[:, 0] ^= 0x80
    offsets = np.arange(rows + 1, dtype=np.int64) * width
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(digits)]
    return pa.Array.from_buffers(pa.large_binary(), rows, buffers)


def offsets_and_bytes(keys: pa.Array) -> tuple[Array, Array]:
    """The buffers of keys that are bytes. The offsets need not start at 0."""
    keys.validate(full=True)  # they go to kernels that check no bounds
    _, offsets, data = keys.buffers()
    ends: Array = np.frombuffer(offsets, np.int32 if keys.type == pa.binary() else np.int64)
    return ends[keys.offset : keys.offset + len(keys) + 1], np.frombuffer(data or b"", np.uint8)


def count_below(ascending: pa.Array, key: Key, *, or_equal: bool) -> int:
    if isinstance(key, int):
        return int(ascending.to_numpy().searchsorted(key, "right" if or_equal else "left"))
    search = bisect.bisect_right if or_equal else bisect.bisect_left
    return search(ascending, key, key=lambda scalar: scalar.as_py())


def first_descent(values: pa.Array) -> int | None:
    """The position of the first value that should stand before its predecessor."""
    if values[values.null_count :].null_count:
        is_null = values.is_null().to_numpy(zero_copy_only=False)
        return int(np.argmax(is_null[1:] > is_null[:-1])) + 1
    keys = sort_keys(values[values.null_count :])
    found = pc.index(pc.less(keys[1:], keys[:-1]), True).as_py() if len(keys) > 1 else -1
    return None if found < 0 else int(values.null_count + found + 1)
