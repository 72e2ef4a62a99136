"""Packed structs that Lance misreads: it does not skip a field that was dropped from one."""

from collections.abc import Iterable, Iterator

import lance
import pyarrow as pa
from pyroaring import FrozenBitMap

from raylance.errors import UnsupportedTableError
from raylance.kernels import nested
from raylance.table.caches import cached_by_bytes
from raylance.table.location import in_parallel
from raylance.table.snapshot import Snapshot


@cached_by_bytes(
    64 << 10, lambda _: 0, lambda snapshot, fragments: (snapshot.table, snapshot.version, fragments)
)
def refuse_misread_structs(snapshot: Snapshot, fragments: FrozenBitMap) -> None:
    """The files have the right values still, and a rewrite would store the wrong ones."""
    packed = {id_: f.arrow.type for id_, f in snapshot.fields.items() if nested.is_packed(f.arrow)}
    if not packed:
        return

    def check(file: lance.fragment.DataFile) -> None:
        reader = (snapshot.folder("data", file.base_id) / file.path).open_lance()
        stored = list(_packed_names(reader.metadata().schema))
        reads_a_prefix = (file.file_major_version, file.file_minor_version) > (2, 0)
        for id_ in packed.keys() & file.fields:
            names = packed[id_].names
            wider = [old for old in stored if {*names} < {*old} and names not in stored]
            if any(not reads_a_prefix or old[: len(names)] != names for old in wider):
                raise UnsupportedTableError(
                    f"A field was dropped from the packed struct {snapshot.field_paths[id_]}, and "
                    "Lance now returns wrong values for the others. Restore a version that has "
                    "the field, or drop the whole struct."
                )

    files = (file for id_ in fragments for file in snapshot.fragments[id_].files)
    in_parallel(check, [f for f in files if f.file_major_version >= 2 and packed.keys() & f.fields])


def _packed_names(fields: Iterable[pa.Field]) -> Iterator[list[str]]:
    for field in fields:
        if nested.is_packed(field):
            yield field.type.names
        else:
            yield from _packed_names(nested.child_fields(field.type))
