"""The kinds of index that pylance has, and what their format versions mean."""

from dataclasses import dataclass

from raylance.table.segments import Segment


@dataclass(frozen=True)
class Kind:
    newest_version: int
    addresses_since: int | None
    """With stable row ids, the format version from which it holds addresses all the same."""


KINDS = {
    "bitmap": Kind(1, addresses_since=1),
    "bloomfilter": Kind(0, addresses_since=0),
    "btree": Kind(1, addresses_since=1),
    "fm": Kind(10, addresses_since=0),
    "inverted": Kind(3, addresses_since=None),
    "json": Kind(1, addresses_since=1),
    "labellist": Kind(2, addresses_since=2),
    "minhashlsh": Kind(1, addresses_since=1),
    "ngram": Kind(1, addresses_since=1),
    "rtree": Kind(1, addresses_since=1),
    "vector": Kind(2, addresses_since=None),
    "zonemap": Kind(1, addresses_since=0),
}


def is_known(segment: Segment) -> bool:
    return segment.kind in KINDS and segment.version <= KINDS[segment.kind].newest_version
