"""Carries the deletions that others made during a rewrite to the rows' new addresses."""

from itertools import pairwise

import lance
import numpy as np
from pyroaring import BitMap

from raylance.commit.changes import Baseline, DeletionReader
from raylance.errors import ROWS_RETURNED, StaleRowsError
from raylance.indices.moves import AddressMap
from raylance.kernels.arrays import GONE, high_halves, low_halves, run_bounds
from raylance.kernels.row_sets import bitmap_of, values_of
from raylance.table.deletions import deletion_file, with_deletions
from raylance.table.location import Location, in_parallel
from raylance.table.row_ids import empty_fragment
from raylance.table.snapshot import Snapshot


class CarriedDeletions:
    """Each call does only what is new since the last, which keeps a commit's window short."""

    def __init__(
        self,
        baseline: Baseline,
        address_map: AddressMap,
        fragments: list[lance.FragmentMetadata],
        reader: DeletionReader,
    ) -> None:
        self._baseline, self._address_map, self._reader = baseline, address_map, reader
        self._written = fragments
        self.files: list[Location] = []
        """Every deletion file that was written, superseded ones included."""
        self._start_over()

    def _start_over(self) -> None:
        self._fragments = {fragment.id: fragment for fragment in self._written}
        self._old_offsets = {state.id: BitMap() for state in self._baseline.fragments}
        self._new_offsets = {id_: BitMap() for id_ in self._fragments}
        self._unsaved: set[int] = set()
        self._never_copied = 0

    def apply(self, latest: Snapshot) -> list[lance.FragmentMetadata]:
        """The new fragments, less the rows that `latest` no longer has at their old addresses."""
        deleted = self._reader.read(latest, self._baseline.fragment_ids & latest.fragment_ids)
        for state in self._baseline.fragments:
            if state.id not in deleted:
                deleted[state.id] = BitMap(range(state.rows))
        if any(not seen <= deleted[id_] for id_, seen in self._old_offsets.items()):
            self._start_over()
        self._translate(deleted)
        if self._never_copied != sum(state.deleted for state in self._baseline.fragments):
            raise StaleRowsError(ROWS_RETURNED)
        for fragment in in_parallel(lambda id_: self._save(latest, id_), self._unsaved):
            self._fragments[fragment.id] = fragment
        self._unsaved.clear()
        return list(self._fragments.values())

    def _translate(self, deleted: dict[int, BitMap]) -> None:
        for id_, offsets in deleted.items():
            if not (fresh := offsets - self._old_offsets[id_]):
                continue
            moved = np.sort(self._address_map(np.uint64(id_ << 32) | values_of(fresh)))
            moved = moved[moved != GONE]
            targets = high_halves(moved)
            for start, stop in pairwise(run_bounds(targets).tolist()):
                self._new_offsets[int(targets[start])] |= bitmap_of(low_halves(moved)[start:stop])
                self._unsaved.add(int(targets[start]))
            self._never_copied += len(fresh) - len(moved)
            self._old_offsets[id_] = offsets

    def _save(self, latest: Snapshot, id_: int) -> lance.FragmentMetadata:
        fragment, offsets = self._fragments[id_], self._new_offsets[id_]
        if len(offsets) == fragment.physical_rows:
            return empty_fragment(latest, id_)
        fragment = with_deletions(latest, fragment, offsets)
        self.files.append(deletion_file(latest, fragment))
        return fragment
