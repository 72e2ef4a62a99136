"""Remaps the row addresses in index entries, through a rewrite's row address map.

An index lists rows in no useful order, so a task that looks its entries up reads the whole address
map. Where that would take many tasks, entries travel to the map's pieces instead, and back.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
from pyroaring import BitMap, FrozenBitMap

from raylance.errors import InvariantError
from raylance.indices.kinds import is_known, kind_of
from raylance.kernels.arrays import GONE, U64, RowSet, bitmap_of, high_halves, low_halves
from raylance.runtime.engine import Engine
from raylance.storage.location import Location
from raylance.table.deletions import deleted_offsets
from raylance.table.routing import Scattered, Share, gather, route, scatter
from raylance.table.row_array import RowArray, RowSpace, save
from raylance.table.row_ids import live_row_ids
from raylance.table.segments import Segment
from raylance.table.snapshot import Snapshot

BYTES_PER_ID = 96
MOST_READS_OF_THE_MAP = 12
"""A join reads and writes about this many times the map's bytes."""
_REWRITTEN = np.uint64(1 << 63)


def holds_row_ids(snapshot: Snapshot, segment: Segment) -> bool:
    """Whether the segment is known to refer to rows by stable row id, and not by address."""
    if not snapshot.has_stable_row_ids or not is_known(segment):
        return False
    since = kind_of(segment).addresses_since
    return since is None or segment.version < since


@dataclass(frozen=True)
class RowAddressMap:
    """Where a rewrite put each row."""

    new_addresses: RowArray
    """By old row: its new address, counting fragments from 0; GONE for a deleted row."""
    first_fragment: int
    tombstone: int
    """A reserved fragment id that never gets rows, for dead entries that cannot be dropped."""

    @cached_property
    def old_fragments(self) -> FrozenBitMap:
        return FrozenBitMap(self.new_addresses.space.fragments.tolist())

    def __call__(self, addresses: U64) -> U64:
        new = self.new_addresses.take(self.new_addresses.space.numbers(addresses))
        return np.add(new, np.uint64(self.first_fragment << 32), out=new, where=new != GONE)


@dataclass(frozen=True)
class RowRemapper:
    """Filters and remaps the ids of one source segment. It is small, and is sent to tasks."""

    snapshot: Snapshot
    fragments: FrozenBitMap
    """The live fragments whose entries this source supplies. Its other entries are dropped."""
    by_row_id: bool = False
    address_map: RowAddressMap | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {name: self.__dict__[name] for name in self.__dataclass_fields__}

    @cached_property
    def only_filters(self) -> bool:
        """Whether every entry either stays as it is or is dropped, as `live` says."""
        return self.address_map is None and not self._has_pending_remap

    @cached_property
    def live(self) -> RowSet:
        """The rows of `fragments` that are not deleted, in the terms that the segment uses."""
        if not self.by_row_id:
            return RowSet({id_: self._live_offsets(id_) for id_ in self.fragments})
        buckets: dict[int, BitMap] = {}
        for id_ in self.fragments:
            ids = live_row_ids(self.snapshot, id_)
            highs = high_halves(ids)
            for high in range(highs.min(), highs.max() + 1) if len(ids) else ():
                lows = bitmap_of(low_halves(ids)[highs == high])
                buckets.setdefault(high, BitMap()).update(lows)
        return RowSet(dict(buckets))

    def __call__(self, ids: U64) -> U64:
        """The id that each entry has in the new segment, or GONE. May return `ids` itself."""
        if self._has_pending_remap:
            remapped = self.snapshot.dataset.remap_row_addrs(pa.array(ids))
            ids = remapped.fill_null(pa.scalar(GONE)).to_numpy()
        if self.address_map is None:
            kept = self.live.contains(ids)
            return ids if kept.all() else np.where(kept, ids, GONE)
        rewritten = self._rewritten.contains(ids)
        if rewritten.all():
            return self.address_map(ids)
        new_ids = np.where(self._unaffected.live.contains(ids), ids, GONE)
        new_ids[rewritten] = self.address_map(ids[rewritten])
        return new_ids

    def with_tombstones(self, translated: U64, first_entry: int) -> U64:
        """Point dead entries, for files that cannot drop them, at the tombstone fragment."""
        assert self.address_map is not None
        offsets = np.arange(first_entry, first_entry + len(translated)).astype(np.uint32)
        tombstones = np.uint64(self.address_map.tombstone << 32) | offsets
        return np.where(translated == GONE, tombstones, translated)

    @cached_property
    def _has_pending_remap(self) -> bool:
        return self.snapshot.has_pending_remap and not self.by_row_id

    @cached_property
    def _rewritten(self) -> RowSet:
        assert self.address_map is not None
        return RowSet(dict.fromkeys(self.fragments & self.address_map.old_fragments))

    @cached_property
    def _unaffected(self) -> "RowRemapper":
        assert self.address_map is not None
        return RowRemapper(self.snapshot, self.fragments - self.address_map.old_fragments)

    def _live_offsets(self, fragment_id: int) -> BitMap | None:
        fragment = self.snapshot.fragments[fragment_id]
        if fragment.deletion_file is None:
            return None
        return deleted_offsets(self.snapshot, fragment_id).flip(0, fragment.physical_rows)


@dataclass(frozen=True)
class Translation:
    """The work of remapping every id of one segment."""

    read_ids: Callable[[range], U64]
    entries: RowSpace
    """The segment's entries, in pieces for one task each."""
    remapper: RowRemapper
    scratch: Location

    @staticmethod
    def of(
        read_ids: Callable[[range], U64],
        count: int,
        piece: int,
        remapper: RowRemapper,
        scratch: Location,
    ) -> "Translation":
        entries = RowSpace(np.zeros(1, np.int64), np.array([count]), max(piece, 1))
        return Translation(read_ids, entries, remapper, scratch)

    @property
    def needs_join(self) -> bool:
        address_map = self.remapper.address_map
        reads = len(self.entries.pieces), len(address_map.new_addresses.files) if address_map else 0
        return min(reads) > MOST_READS_OF_THE_MAP


def translate(
    engine: Engine, translations: list[Translation], may_join: bool = True
) -> list[RowArray]:
    """The new id, or GONE, of each segment's entries. A join needs one entry a row at most."""
    direct = [each for each in translations if not (may_join and each.needs_join)]
    saved = engine.map(_look_up, ((each, span) for each in direct for span in each.entries.pieces))
    files = {id(each): [next(saved) for _ in each.entries.pieces] for each in direct}
    return [
        RowArray(
            each.scratch,
            each.entries,
            files[id(each)] if id(each) in files else _join(engine, each),
        )
        for each in translations
    ]


def _look_up(work: Translation, entries: range) -> str:
    return save(work.scratch, work.remapper(work.read_ids(entries)))


def _join(engine: Engine, work: Translation) -> list[str]:
    assert work.remapper.address_map is not None
    routed, unaffected = zip(
        *engine.map(_route_to_map, ((work, span) for span in work.entries.pieces)), strict=True
    )
    space = work.remapper.address_map.new_addresses.space
    pieces = zip(space.pieces, route(engine, work.scratch, space, routed), strict=True)
    remapped = [*unaffected, *engine.map(_remap_piece, ((work, *piece) for piece in pieces))]
    shares = route(engine, work.scratch, work.entries, remapped)
    spans = zip(work.entries.pieces, shares, strict=True)
    return list(engine.map(_collect, ((work, *span) for span in spans)))


class _RowNumbers(RowAddressMap):
    """Flags the rewritten rows, and gives their position in the map without reading it."""

    def __call__(self, addresses: U64) -> U64:
        numbers: U64 = self.new_addresses.space.numbers(addresses).view(np.uint64) | _REWRITTEN
        return numbers


def _route_to_map(work: Translation, entries: range) -> tuple[Scattered, Scattered]:
    """Scatter the entries of rewritten rows by old row, and the other rows' ids by entry."""
    to = work.remapper.address_map
    assert to is not None
    numbering = _RowNumbers(to.new_addresses, to.first_fragment, to.tombstone)
    ids = replace(work.remapper, address_map=numbering)(work.read_ids(entries))
    rewritten = np.flatnonzero((ids >= _REWRITTEN) & (ids != GONE))
    unaffected = np.flatnonzero(ids < _REWRITTEN)
    rows = (ids[rewritten] ^ _REWRITTEN).view(np.int64)
    return (
        scatter(
            work.scratch, to.new_addresses.space, rows, (rewritten + entries.start).view(np.uint64)
        ),
        scatter(work.scratch, work.entries, unaffected + entries.start, ids[unaffected]),
    )


def _remap_piece(work: Translation, rows: range, shares: list[Share]) -> Scattered:
    to = work.remapper.address_map
    assert to is not None
    entries, given = gather(work.scratch, rows, shares)
    if given != np.count_nonzero(entries != GONE):
        raise InvariantError("An index has a row twice. Run `raylance verify` to see where.")
    new = to.new_addresses.read(rows)
    kept = (entries != GONE) & (new != GONE)
    new_ids = new[kept] + np.uint64(to.first_fragment << 32)
    return scatter(work.scratch, work.entries, entries[kept].view(np.int64), new_ids)


def _collect(work: Translation, entries: range, shares: list[Share]) -> str:
    return save(work.scratch, gather(work.scratch, entries, shares)[0])
