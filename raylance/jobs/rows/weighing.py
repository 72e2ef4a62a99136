"""Weighs every row of a rewrite, and plans its reads by those weights."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from itertools import pairwise
from operator import itemgetter
from typing import Any
from uuid import uuid4

import numpy as np

from raylance.engine import Engine
from raylance.errors import UnsupportedTableError
from raylance.jobs.rows.scale import KEY_BYTES, Scale, Stretch
from raylance.kernels.arrays import Array, offsets_of, pack
from raylance.kernels.dictionaries import Unions
from raylance.kernels.splits import plan_spans, sample_by_bytes
from raylance.table.location import Location
from raylance.table.row_array import save
from raylance.table.scans import Span
from raylance.table.snapshot import Snapshot

_READS_IN_A_SPAN = 4  # pages are joined to this many reads and then divided, so that reads are full


@dataclass(frozen=True)
class Read(Span):
    """What a task reads in one go."""

    size: int
    """Of the carried columns, decoded."""
    file: str
    """Of scratch, with 32 bits for each row's whole weight."""
    position: int
    """Of the first row in that file."""

    def part(self, start: int, stop: int) -> "Read":
        size = self.size * (stop - start) // self.rows
        skip, position = self.skip + start, self.position + start
        return replace(self, skip=skip, rows=stop - start, size=size, position=position)

    def weights(self, scratch: Location) -> Array:
        return np.frombuffer((scratch / self.file).read(4 * self.position, 4 * self.rows), "<u4")


@dataclass(frozen=True)
class Weights:
    reads: list[Read]
    """They cover the live rows, in order."""
    total: int
    heaviest: int
    lightest: Read
    """One row."""
    step: int
    sample: str
    """A scratch file with the number of one row for each `step` carried bytes."""

    @property
    def carried(self) -> int:
        return sum(read.size for read in self.reads)

    @staticmethod
    def from_json(saved: dict[str, Any]) -> "Weights":
        reads, lightest = [Read(**read) for read in saved["reads"]], Read(**saved["lightest"])
        return Weights(**{**saved, "reads": reads, "lightest": lightest})

    def to_json(self, scratch: Location) -> tuple[dict[str, Any], list[Location]]:
        names = {self.sample, *(read.file for read in self.reads)}
        return asdict(self), [scratch / name for name in names]


@dataclass(frozen=True)
class _Lot:
    reads: list[Read]
    total: int
    heaviest: int
    lightest: tuple[int, Read]
    sample: Array
    unions: Unions


def weigh(
    engine: Engine, scale: Scale, lots: list[list[Stretch]], scratch: Location, most: int, step: int
) -> Weights:
    """No read has more than `most` carried bytes, unless it is one row."""
    calls = ((scale, lot, scratch, most, step) for lot in lots)
    found = [lot for lot in engine.map(_weigh_lot, calls, memory=scale.memory) if lot]
    refuse_overflow([lot.unions for lot in found])
    return Weights(
        reads=[read for lot in found for read in lot.reads],
        total=sum(lot.total for lot in found),
        heaviest=max(lot.heaviest for lot in found),
        lightest=min((lot.lightest for lot in found), key=itemgetter(0))[1],
        step=step,
        sample=save(scratch, np.concatenate([lot.sample for lot in found])),
    )


def refuse_overflow(found: Sequence[Unions]) -> None:
    """Lance gives a data file one dictionary for each field."""
    for unions in found[1:]:
        found[0].update(unions)
    if names := found[0].overflowing:
        raise UnsupportedTableError(
            f"Column {names[0]} has more distinct values, over all fragments, than the indices of "
            "its dictionary can number. Cast it to its value type with alter_columns."
        )


def _weigh_lot(
    scale: Scale, lot: list[Stretch], scratch: Location, most: int, step: int
) -> _Lot | None:
    name, unions = f"{uuid4().hex}.u32", Unions()
    reads, samples, lightest = [], [], []
    total = heaviest = position = 0
    with (scratch / name).create() as file:
        for rows in filter(lambda rows: rows.span.rows, scale.rows(lot, unions)):
            offsets, weights = offsets_of(rows.carried + KEY_BYTES), rows.fetched + rows.carried
            whole = Read(
                rows.span.fragments,
                rows.span.skip,
                rows.span.rows,
                int(offsets[-1]),
                name,
                position,
            )
            for start, stop in pairwise(
                plan_spans(rows.marks, offsets, _READS_IN_A_SPAN * most, most).tolist()
            ):
                size = int(offsets[stop] - offsets[start])
                reads.append(replace(whole.part(start, stop), size=size))
            sampled, counts = sample_by_bytes(offsets, step, int(rows.numbers[0]))
            samples.append(np.repeat(rows.numbers[sampled], counts))
            least = int(weights.argmin())
            lightest.append((int(weights[least]), whole.part(least, least + 1)))
            file.write((weights + KEY_BYTES).clip(max=2**32 - 1).astype("<u4").tobytes())
            total, heaviest = total + int(weights.sum()), max(heaviest, int(weights.max()))
            position += len(weights)
    if not reads:
        return None
    reads, sample = _join_fragments(scale.snapshot, reads, most), np.concatenate(samples)
    return _Lot(reads, total, heaviest, min(lightest, key=itemgetter(0)), sample, unions)


def _join_fragments(snapshot: Snapshot, reads: list[Read], most: int) -> list[Read]:
    """Small fragments share a scan, in which Lance still reads each by itself, but all at once."""

    def size(read: Read) -> int:
        is_whole = read.rows == sum(snapshot.fragments[id_].num_rows for id_ in read.fragments)
        return read.size if is_whole else most + 1

    groups = (reads[span.start : span.stop] for span in pack(list(map(size, reads)), most))
    return [
        replace(
            group[0],
            fragments=[id_ for read in group for id_ in read.fragments],
            rows=sum(read.rows for read in group),
            size=sum(read.size for read in group),
        )
        for group in groups
    ]
