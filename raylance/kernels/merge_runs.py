"""A stable sort that is fast on a few sorted runs laid end to end.

numpy's and Arrow's sorts mispredict a branch on every other comparison of interleaved runs.
These merges have no such branch. Indices are unsigned, which spares numba a test for each.
"""

from typing import Any

import numpy as np
import pyarrow as pa

from raylance.kernels.arrays import Array
from raylance.kernels.compiled import compiled
from raylance.kernels.sort_keys import offsets_and_bytes

_u: Any = np.uint64
_ONE = _u(1)
# Bytes are compared seven at a time. The low bits of such a digit count the bytes that were left.
_DIGIT_BYTES, _LENGTH_BITS = 7, 4


def merged_order(keys: pa.Array) -> Array | None:
    """The stable argsort of `sort_keys`, or None if they are in order already."""
    size = len(keys)
    if size < 2:
        return None
    # Row 0 of `digits` and `order` holds the input and the result; row 1 is the merge's other side.
    digits, order = _pooled((2, size), np.int64), _pooled((2, size), np.uint32)
    work = (digits, order, np.empty(size + 1, np.int64), np.empty((size, 3), np.int64))
    if keys.type == pa.int64():
        moved = _sort_integers(keys.to_numpy(), work)
    else:
        offsets, data = offsets_and_bytes(keys)
        data = data if len(data) >= 8 else np.pad(data, (0, 8))
        words: Array = np.ndarray(len(data) - 7, np.uint64, data, strides=(1,))
        words.flags.writeable = offsets.flags.writeable = False  # one signature to compile
        moved = _sort_bytes(offsets, words, work)
    return order[0] if moved else None


def _pooled(shape: tuple[int, int], dtype: Any) -> Array:
    """Arrow's pool keeps freed memory mapped, where numpy would fault each page in again."""
    buffer = pa.allocate_buffer(shape[0] * shape[1] * np.dtype(dtype).itemsize)
    return np.frombuffer(buffer, dtype).reshape(shape)


@compiled
def _sort_integers(keys: Array, work: Any) -> Any:
    digits, order = work[0][0], work[1][0]
    for row in range(len(keys)):
        digits[row], order[row] = keys[row], row
    return _sort_span(work, 0, len(keys))


@compiled
def _sort_bytes(offsets: Array, words: Array, work: Any) -> Any:
    """Sort by the first digit that differs, then each group that ties on it in the same way."""
    digits, order = work[0][0], work[1][0]
    for slot in range(len(order)):
        order[slot] = slot
    moved = False
    groups = [(0, len(order), 0)]
    while groups:
        start, stop, depth = groups.pop()
        depth, all_equal = _common_prefix(offsets, words, order[start:stop], depth)
        if all_equal:
            continue
        for slot in range(_u(start), _u(stop)):
            row = _u(order[slot])
            left = min(offsets[row + _ONE] - offsets[row] - depth, _DIGIT_BYTES + 1)
            head = _leading_bytes(words, offsets[row] + depth, min(left, _DIGIT_BYTES))
            digits[slot] = np.int64(head >> _u(8 - _LENGTH_BITS)) | left
        moved |= _sort_span(work, start, stop)
        tied = start
        for slot in range(start + 1, stop + 1):
            if slot == stop or digits[_u(slot)] != digits[_u(tied)]:
                if slot - tied > 1 and digits[tied] % (1 << _LENGTH_BITS) > _DIGIT_BYTES:
                    groups.append((tied, slot, depth + _DIGIT_BYTES))
                tied = slot
    return moved


@compiled
def _common_prefix(offsets: Array, words: Array, rows: Array, known: int) -> tuple[int, bool]:
    """How many bytes these keys share, given that they share `known`, and if that is all."""
    first = offsets[rows[0]]
    shared = length = offsets[rows[0] + 1] - first
    same_length = True
    for row in rows:
        start = offsets[_u(row)]
        own_length = offsets[_u(row) + _ONE] - start
        same_length &= own_length == length
        shared = min(shared, own_length)
        for at in range(known, shared, 8):
            count = min(shared - at, 8)
            differing = _leading_bytes(words, first + at, count)
            differing ^= _leading_bytes(words, start + at, count)
            if differing:
                shared = at
                while not differing >> _u(56):
                    differing <<= _u(8)
                    shared += 1
                break
    return shared, same_length and shared == length


@compiled
def _leading_bytes(words: Array, position: int, count: int) -> Any:
    """Up to 8 bytes as a big-endian word, padded with zeros. `words` has one at every byte."""
    if count == 0:
        return _u(0)
    inside = min(position, len(words) - 1)
    word = words[_u(inside)]
    word = (word >> _u(8)) & _u(0x00FF00FF00FF00FF) | (word & _u(0x00FF00FF00FF00FF)) << _u(8)
    word = (word >> _u(16)) & _u(0x0000FFFF0000FFFF) | (word & _u(0x0000FFFF0000FFFF)) << _u(16)
    word = word >> _u(32) | word << _u(32)
    unused = _u(64 - 8 * count)
    return word << _u(8 * (position - inside)) >> unused << unused


@compiled
def _sort_span(work: Any, start: int, stop: int) -> bool:
    """Merge the runs in a span of the digits, and `order` with them. False if it is one run."""
    digits, order, bounds, merges = work
    bounds[0], runs = start, 1
    for slot in range(_u(start + 1), _u(stop)):
        if digits[0, slot] < digits[0, slot - _ONE]:
            bounds[runs] = slot
            runs += 1
    if runs == 1:
        return False
    bounds[runs] = stop
    for slot in range(_u(start), _u(stop)):
        digits[1, slot], order[1, slot] = digits[0, slot], order[0, slot]
    # Each merge is (first run, last run + 1, the side it writes). Splitting by rows, and not by
    # runs, lets a large run pass through few of them.
    merges[0, 0], merges[0, 1], merges[0, 2] = 0, runs, 0
    planned = 1
    for merge in range(runs - 1):
        first, last, side = merges[merge, 0], merges[merge, 1], merges[merge, 2]
        middle = _middle_run(bounds, first, last)
        for low, high in ((first, middle), (middle, last)):
            if high - low > 1:
                merges[planned, 0], merges[planned, 1], merges[planned, 2] = low, high, 1 - side
                planned += 1
    for merge in range(runs - 2, -1, -1):
        first, last, side = merges[merge, 0], merges[merge, 1], merges[merge, 2]
        edges = _u(bounds[first]), _u(bounds[_middle_run(bounds, first, last)]), _u(bounds[last])
        _merge_two(digits[1 - side], order[1 - side], digits[side], order[side], edges)
    return True


@compiled
def _middle_run(bounds: Array, first: int, last: int) -> Any:
    half = (bounds[first] + bounds[last]) // 2
    run = first + 1 + np.searchsorted(bounds[first + 1 : last - 1], half)
    return run - 1 if run > first + 1 and half - bounds[run - 1] < bounds[run] - half else run


@compiled
def _merge_two(keys: Array, rows: Array, to_keys: Array, to_rows: Array, edges: Any) -> None:
    """Merge from both ends at once: the two chains of loads do not wait for each other."""
    left, right, right_end = edges
    left_end, front, back = right, left, right_end
    while left < left_end and right < right_end:
        for _ in range(min(left_end - left, right_end - right)):
            a, b = keys[left], keys[right]
            from_right = _u(b < a)
            to_keys[front], to_rows[front] = min(a, b), rows[right if b < a else left]
            left, right, front = left + (_ONE - from_right), right + from_right, front + _ONE

            a, b = keys[left_end - _ONE], keys[right_end - _ONE]
            from_left, back = _u(b < a), back - _ONE
            to_keys[back] = max(a, b)
            to_rows[back] = rows[(left_end if b < a else right_end) - _ONE]
            left_end, right_end = left_end - from_left, right_end - (_ONE - from_left)
    rest = left if left < left_end else right
    for step in range(back - front):
        to_keys[front + step], to_rows[front + step] = keys[rest + step], rows[rest + step]
