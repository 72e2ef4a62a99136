"""Filter, translate and unite postings: sets of 64-bit ids, one for each key.

Most pieces of a merge are copied unopened. Of the others, large ones go through pyroaring and small
ones through the batch kernels. At most about `batch` ids are ever decoded at once.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import pyarrow as pa
from pyroaring import BitMap

from raylance.kernels import posting_bytes
from raylance.kernels.arrays import (
    GONE,
    U64,
    Array,
    RowSet,
    offsets_of,
    pack,
    run_bounds,
    stable_order,
)
from raylance.kernels.posting_bytes import COLUMNS, COUNT, HIGH, KEY, SIZE, START

Translation: TypeAlias = Callable[[U64], U64]
"""Gives each id's successor, or GONE."""
Rule: TypeAlias = RowSet | Translation | None
"""The ids to keep, a translation, or None to keep all."""

EMPTY_POSTING = bytes(4)
_LARGE = 256
"""The ids from which a piece repays a Python object."""
_INSERTION_SORT_MOST = 128


@dataclass(frozen=True)
class Pieces:
    """Roaring bitmaps, each of the ids that one key has under one high half. None is empty."""

    data: Array
    table: Array

    def __post_init__(self) -> None:
        # numba would compile each kernel again for writable bytes.
        self.data.flags.writeable = False
        if len(self.data) >> 32:
            raise ValueError("The postings of one key range exceed 4 GiB.")

    @staticmethod
    def parse(postings: pa.Array, whole: Callable[[int], BitMap]) -> "Pieces":
        """Keyed by position. `whole` spells out a piece that stands for all of a high half."""
        _, offsets, data = postings.buffers()
        bounds = np.frombuffer(offsets, np.int32, len(postings) + 1, 4 * postings.offset)
        content = np.frombuffer(memoryview(data).toreadonly(), np.uint8)
        table = posting_bytes.split(content, bounds.astype(np.int64))
        pieces = Pieces(content, table)
        if pieces.counts.all():
            return pieces
        wholes = table[table[:, SIZE] == 0, :START].tolist()
        spelled_out = Pieces.of_bitmaps((key, high, whole(high)) for key, high in wholes)
        return Pieces.concat([pieces[pieces.counts > 0], spelled_out])

    @staticmethod
    def of_bitmaps(bitmaps: Iterable[tuple[int, int, BitMap]]) -> "Pieces":
        """From (key, high half, low halves)."""
        data, rows = bytearray(), []
        for key, high, lows in bitmaps:
            if lows:
                serialized = lows.serialize()
                rows.append((key, high, len(data), len(serialized), len(lows)))
                data += serialized
        return Pieces(np.frombuffer(data, np.uint8), np.array(rows, np.uint32).reshape(-1, COLUMNS))

    @staticmethod
    def of_pairs(keys: Array, ids: U64) -> "Pieces":
        """From pairs in any order. Repeats and GONE are dropped."""
        if not len(ids):
            return Pieces.of_bitmaps([])
        keys, ids = np.require(keys, np.uint32, ["C", "W"]), np.require(ids, None, ["C", "W"])
        grouped, bounds, unsorted = posting_bytes.group(keys, ids, _INSERTION_SORT_MOST)
        starts, stops = bounds[:-1][unsorted].tolist(), bounds[1:][unsorted].tolist()
        for start, stop in zip(starts, stops, strict=True):
            grouped[start:stop].sort()
        return Pieces(*posting_bytes.encode(grouped, bounds))

    @staticmethod
    def concat(parts: Sequence["Pieces"]) -> "Pieces":
        parts = [part for part in parts if len(part)]
        if len(parts) < 2:
            return parts[0] if parts else Pieces.of_bitmaps([])
        table = np.concatenate([part.table for part in parts])
        row = start = 0
        for part in parts:
            table[row : row + len(part), START] += start
            row, start = row + len(part), start + len(part.data)
        return Pieces(np.concatenate([part.data for part in parts]), table)

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, rows: Array | slice) -> "Pieces":
        if isinstance(rows, slice):
            return Pieces(self.data, self.table[rows])
        chosen = np.flatnonzero(rows) if rows.dtype == np.bool_ else rows
        return Pieces(self.data, self.table.take(chosen, axis=0))

    @property
    def counts(self) -> Array:
        return self.table[:, COUNT]

    @property
    def id_count(self) -> int:
        return int(self.counts.sum(dtype=np.int64))

    @property
    def nbytes(self) -> int:
        return self.data.nbytes + self.table.nbytes

    def rekey(self, keys: Array) -> None:
        """Give the pieces of each key `k` the key `keys[k]`."""
        self.table[:, KEY] = keys.take(self.table[:, KEY])

    def bitmaps(self) -> Iterator[tuple[int, int, BitMap]]:
        data = self.data.data
        for key, high, start, size, _ in self.table.tolist():
            yield key, high, BitMap.deserialize(data[start : start + size].tobytes())

    def pairs(self, batch: int) -> Iterator[tuple[Array, U64]]:
        """Every (key, id), at most `batch` at a time."""
        for span in pack(self.counts, batch):
            pieces = self[span.start : span.stop]
            if pieces.counts[0] <= batch:
                yield pieces._pairs()
                continue
            ((key, high, lows),) = pieces.bitmaps()
            for start in range(0, len(lows), batch):
                yield Pieces.of_bitmaps([(key, high, lows[start : start + batch])])._pairs()

    def _pairs(self) -> tuple[Array, U64]:
        return self.table[:, KEY].repeat(self.counts), posting_bytes.decode(self.data, self.table)

    def postings(self, key_count: int) -> pa.Array:
        """One posting for each key, empty ones included. The pieces come from `unite`."""
        data, offsets = posting_bytes.join(self.data, self.table, key_count)
        narrow = pa.array(offsets).cast(pa.int32()).buffers()[1]
        return pa.Array.from_buffers(pa.binary(), key_count, [None, narrow, pa.py_buffer(data)])


def merge(sources: Iterable[tuple[Pieces, Rule]], batch: int) -> Pieces:
    """The union of what each source's own rule leaves of it."""
    settled: list[Pieces] = []
    to_translate: list[tuple[Pieces, Translation]] = []
    for pieces, rule in sources:
        if rule is None:
            settled.append(pieces)
        elif isinstance(rule, RowSet):
            kept, unsure = _filter(pieces, rule)
            settled += kept
            to_translate.append((unsure, _keeping(rule)))
        else:
            to_translate.append((pieces, rule))
    return unite([*settled, *_translate(to_translate, batch)], batch)


def unite(parts: Sequence[Pieces], batch: int) -> Pieces:
    """One piece for each key and high half, in that order."""
    pieces, slots = _ordered(Pieces.concat(parts))
    if (slots[1:] != slots[:-1]).all():
        return pieces
    bounds = run_bounds(slots)
    members, ids = np.diff(bounds), np.diff(offsets_of(pieces.counts)[bounds])
    large = (members > 1) & (ids >= _LARGE * members)
    small = (members > 1) & ~large
    united = [
        pieces[np.repeat(members == 1, members)],
        Pieces.of_bitmaps(_union(pieces[bounds[i] : bounds[i + 1]]) for i in np.flatnonzero(large)),
    ]
    colliding, starts = pieces[np.repeat(small, members)], offsets_of(members[small])
    for span in pack(ids[small], batch):
        united.append(Pieces.of_pairs(*colliding[starts[span.start] : starts[span.stop]]._pairs()))
    return _ordered(Pieces.concat([_compacted(united[0]), *united[1:]]))[0]


def _ordered(pieces: Pieces) -> tuple[Pieces, U64]:
    """The pieces by key and then high half, and these two as one number for each."""
    if not len(pieces):
        return pieces, np.empty(0, np.uint64)
    table = posting_bytes.by_key(pieces.table)
    slots = table[:, KEY].astype(np.uint64) << np.uint64(32) | table[:, HIGH]
    if (slots[1:] < slots[:-1]).any():
        return _ordered(pieces[stable_order(pieces.table[:, HIGH])])
    return Pieces(pieces.data, table), slots


def _union(pieces: Pieces) -> tuple[int, int, BitMap]:
    bitmaps = pieces.bitmaps()
    key, high, united = next(bitmaps)
    for _, _, lows in bitmaps:
        united |= lows
    united.run_optimize()
    return key, high, united


def _compacted(pieces: Pieces) -> Pieces:
    """Without the bytes of pieces that were left out. They must be in key order."""
    if not len(pieces):
        return pieces
    data, offsets = posting_bytes.join(pieces.data, pieces.table, int(pieces.table[-1, KEY]) + 1)
    data.flags.writeable = False
    return Pieces(data, posting_bytes.split(data, offsets))


def _filter(pieces: Pieces, live: RowSet) -> tuple[list[Pieces], Pieces]:
    """What is settled without decoding, and the small pieces whose ids must each be tested."""
    highs = pieces.table[:, HIGH]
    whole = np.isin(highs, [high for high, lows in live.buckets.items() if lows is None])
    if whole.all():
        return [pieces], pieces[:0]
    partial = {high: lows for high, lows in live.buckets.items() if lows is not None}
    unsure, large = np.isin(highs, list(partial)), pieces.counts >= _LARGE
    trimmed = Pieces.of_bitmaps(
        (key, high, lows & partial[high]) for key, high, lows in pieces[unsure & large].bitmaps()
    )
    return [pieces[whole], trimmed], pieces[unsure & ~large]


def _keeping(live: RowSet) -> Translation:
    return lambda ids: np.where(live.contains(ids), ids, GONE)


def _translate(sources: list[tuple[Pieces, Translation]], batch: int) -> list[Pieces]:
    translated: list[Pieces] = []
    for keys, ids in _translated_pairs(sources, batch):
        translated.append(Pieces.of_pairs(keys, ids))
        # Scattered, a batch of a frequent key takes two bytes an id, and the union one bit a row.
        if sum(part.nbytes for part in translated[1:]) > max(8 * batch, translated[0].nbytes):
            translated = [unite(translated, batch)]
    return translated


def _translated_pairs(
    sources: list[tuple[Pieces, Translation]], batch: int
) -> Iterator[tuple[Array, U64]]:
    """In full batches across sources, so that few of the new pieces collide."""
    keys: list[Array] = []
    ids: list[U64] = []
    for pieces, translation in sources:
        for more_keys, more_ids in pieces.pairs(batch):
            if sum(map(len, ids)) + len(more_ids) > batch:
                yield np.concatenate(keys), np.concatenate(ids)
                keys, ids = [], []
            keys.append(more_keys)
            ids.append(translation(more_ids))
    if ids:
        yield np.concatenate(keys), np.concatenate(ids)
