"""BTREE segments: one (value, id) entry for each row, sorted by value."""

from collections.abc import Iterator
from functools import partial
from weakref import WeakKeyDictionary

from raylance.engine import Engine
from raylance.errors import InvariantError
from raylance.indices.btree_files import (
    DATA,
    LOOKUP,
    Pages,
    finish_read,
    has_legacy_pages,
    read_entries,
    start_read,
    write_pages,
)
from raylance.indices.btree_merge import merged_entries, task_bytes
from raylance.indices.btree_tail import tail_sources
from raylance.indices.codec import Codec, Entries, SegmentSpec, Written
from raylance.indices.moves import Moves
from raylance.indices.translation import BYTES_PER_ID, Translation, translate
from raylance.kernels.arrays import U64, spans_of
from raylance.table.location import Location
from raylance.table.row_array import RowArray
from raylance.table.segments import Segment

_VERSIONS = (0, 1)
_PART_ROWS = 1 << 21
_opened: WeakKeyDictionary[Segment, Pages] = WeakKeyDictionary()


class BTreeCodec(Codec):
    scans_tail = True

    def recognizes(self, segment: Segment) -> bool:
        if segment.version not in _VERSIONS or segment.details or len(segment.fields) != 1:
            return False
        names = [file.name for file in segment.files] or segment.folder.files()
        if sorted(names) != [DATA, LOOKUP] or has_legacy_pages(segment):
            return False
        return _pages(segment).is_ordinary

    def write(self, engine: Engine, spec: SegmentSpec) -> Written:
        model = _pages(spec.model)
        sources = [(_pages(source.segment), source.moves) for source in spec.sources]
        if other_types := {pages.value_type for pages, _ in sources} - {model.value_type}:
            raise InvariantError(
                f"Segments of {spec.model.name} hold {model.value_type} and {other_types.pop()}. "
                "Build the index again with create_scalar_index(replace=True)."
            )
        sources += tail_sources(engine, spec, model)
        entries = merged_entries(
            engine, sources, spec.memory_budget, _joined(engine, spec, sources)
        )
        return Written(write_pages(spec.target, model, entries))

    def parts(self, segment: Segment, memory_budget: int) -> list[range]:
        """Spans of whole pages, as row numbers."""
        pages = Pages.open(segment.folder)
        most = min(task_bytes(memory_budget) // pages.entry_bytes, _PART_ROWS)
        return spans_of(pages.rows, max(most // pages.page_rows, 1) * pages.page_rows)

    def entries(self, segment: Segment, part: range) -> Iterator[Entries]:
        entries = read_entries(segment.folder, part)
        yield Entries(entries.column(1).to_numpy(), entries.column(0))


CODEC = BTreeCodec()


def _joined(
    engine: Engine, spec: SegmentSpec, sources: list[tuple[Pages, Moves]]
) -> dict[int, RowArray]:
    """The new ids of the sources that are too large for merge tasks to look them up."""
    piece = spec.memory_budget // BYTES_PER_ID
    each = (
        Translation.of(partial(_read_ids, pages.folder), pages.rows, piece, moves, spec.scratch)
        for pages, moves in sources
    )
    large = {number: one for number, one in enumerate(each) if one.needs_join}
    return dict(zip(large, translate(engine, list(large.values())), strict=True))


def _read_ids(folder: Location, rows: range) -> U64:
    ids: U64 = (
        finish_read(start_read((folder / DATA).open_lance(["ids"]), rows)).column(0).to_numpy()
    )
    return ids


def _pages(segment: Segment) -> Pages:
    """Read once for as long as a job holds the segment."""
    if (pages := _opened.get(segment)) is None:
        pages = _opened[segment] = Pages.open(segment.folder)
    return pages
