"""BTREE segments: one (value, id) entry for each row, sorted by value."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from raylance.engine import Engine
from raylance.errors import InvariantError
from raylance.indices.btree_files import DATA, LOOKUP, Pages, read_entries, write_pages
from raylance.indices.btree_merge import COPIES_IN_MEMORY, merged_entries
from raylance.indices.codec import Codec, Entries, SegmentSpec, Written
from raylance.kernels.arrays import spans_of
from raylance.table.location import REQUESTS_AT_ONCE
from raylance.table.segments import Segment

_VERSIONS = (0, 1)
_PART_ROWS = 1 << 21


class BTreeCodec(Codec):
    def recognizes(self, segment: Segment) -> bool:
        return (
            segment.version in _VERSIONS
            and not segment.details
            and sorted(segment.folder.files()) == [DATA, LOOKUP]
            and Pages.open(segment.folder).is_ordinary
        )

    def write(self, engine: Engine, spec: SegmentSpec) -> Written:
        folders = {spec.model.folder, *(source.segment.folder for source in spec.sources)}
        with ThreadPoolExecutor(1 if spec.model.folder.is_local else REQUESTS_AT_ONCE) as pool:
            opened = {pages.folder: pages for pages in pool.map(Pages.open, folders)}
        if len(kinds := {str(pages.value_type) for pages in opened.values()}) > 1:
            raise InvariantError(
                f"The segments of {spec.model.name} hold different types: {sorted(kinds)}. "
                "Build the index again with create_scalar_index(replace=True)."
            )
        sources = [(opened[source.segment.folder], source.moves) for source in spec.sources]
        entries = merged_entries(engine, sources, spec.memory_budget)
        return Written(write_pages(spec.target, opened[spec.model.folder], entries))

    def parts(self, segment: Segment, memory_budget: int) -> list[range]:
        """Spans of whole pages, as row numbers."""
        pages = Pages.open(segment.folder)
        most = min(memory_budget // COPIES_IN_MEMORY // pages.entry_bytes, _PART_ROWS)
        return spans_of(pages.rows, max(most // pages.page_rows, 1) * pages.page_rows)

    def entries(self, segment: Segment, part: range) -> Iterator[Entries]:
        entries = read_entries(segment.folder, part)
        yield Entries(entries.column(1).to_numpy(), entries.column(0))


CODEC = BTreeCodec()
