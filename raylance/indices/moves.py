"""What becomes of each row that an index segment refers to."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
from pyroaring import BitMap, FrozenBitMap

from raylance.indices.kinds import KINDS, is_known
from raylance.kernels.arrays import GONE, U64, high_halves, low_halves
from raylance.kernels.row_sets import RowSet, bitmap_of
from raylance.table.deletions import deleted_offsets
from raylance.table.row_array import RowArray
from raylance.table.row_ids import live_row_ids
from raylance.table.segments import Segment
from raylance.table.snapshot import Snapshot


def holds_row_ids(snapshot: Snapshot, segment: Segment) -> bool:
    """Whether the segment is known to refer to rows by stable row id, and not by address."""
    if not snapshot.has_stable_row_ids or not is_known(segment):
        return False
    since = KINDS[segment.kind].addresses_since
    return since is None or segment.version < since


@dataclass(frozen=True)
class AddressMap:
    """Where a rewrite put each row."""

    places: RowArray
    """By old row: its new address, counting fragments from 0; GONE for a deleted row."""
    first_fragment: int
    tombstone: int
    """A reserved fragment id that never gets rows, for dead entries that cannot be dropped."""

    @cached_property
    def old_fragments(self) -> FrozenBitMap:
        return FrozenBitMap(self.places.space.fragments.tolist())

    def __call__(self, addresses: U64) -> U64:
        places = self.places.take(self.places.space.numbers(addresses))
        return np.add(
            places, np.uint64(self.first_fragment << 32), out=places, where=places != GONE
        )


@dataclass(frozen=True)
class Moves:
    """One source segment's own filter and translation. It is small, and travels to tasks."""

    snapshot: Snapshot
    fragments: FrozenBitMap
    """The live fragments whose rows this source speaks for. Its other entries are dropped."""
    by_row_id: bool = False
    address_map: AddressMap | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {name: self.__dict__[name] for name in self.__dataclass_fields__}

    @property
    def keeps_nothing(self) -> bool:
        return not self.fragments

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
        moving = self._moving.contains(ids)
        if moving.all():
            return self.address_map(ids)
        moved = np.where(self._staying.live.contains(ids), ids, GONE)
        moved[moving] = self.address_map(ids[moving])
        return moved

    def bury(self, translated: U64, first_entry: int) -> U64:
        """Point dead entries, for files that cannot drop them, at the tombstone fragment."""
        assert self.address_map is not None
        offsets = np.arange(first_entry, first_entry + len(translated)).astype(np.uint32)
        graves = np.uint64(self.address_map.tombstone << 32) | offsets
        return np.where(translated == GONE, graves, translated)

    @cached_property
    def _has_pending_remap(self) -> bool:
        return self.snapshot.has_pending_remap and not self.by_row_id

    @cached_property
    def _moving(self) -> RowSet:
        assert self.address_map is not None
        return RowSet(dict.fromkeys(self.fragments & self.address_map.old_fragments))

    @cached_property
    def _staying(self) -> "Moves":
        assert self.address_map is not None
        return Moves(self.snapshot, self.fragments - self.address_map.old_fragments)

    def _live_offsets(self, fragment_id: int) -> BitMap | None:
        fragment = self.snapshot.fragments[fragment_id]
        if fragment.deletion_file is None:
            return None
        return deleted_offsets(self.snapshot, fragment_id).flip(0, fragment.physical_rows)
