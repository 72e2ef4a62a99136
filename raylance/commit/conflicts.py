"""What others have done to some fragments since a job read them."""

import zlib
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache, partial
from typing import Any

import lance
from pyroaring import AbstractBitMap, BitMap, FrozenBitMap

from raylance.errors import ROWS_RETURNED
from raylance.format.internals import data_file_names
from raylance.storage.location import in_parallel
from raylance.table.deletions import deleted_offsets, deletion_file
from raylance.table.snapshot import Snapshot, Table

_MOST_MOVED = 0.05


@dataclass(frozen=True)
class FragmentState:
    id: int
    files: list[list[Any]]
    """Each data file's path, field ids and column numbers."""
    rows: int
    deleted: int
    updates: int
    """With stable row ids, a checksum of the versions at which its rows were last updated."""


@dataclass(frozen=True)
class ReadSet:
    """A version as a job read it. It outlives the version, which a cleanup may remove."""

    version: int
    types: dict[str, str]
    """By field id."""
    fragments: list[FragmentState]
    key_fields: list[int] = field(default_factory=list)
    unfilled: dict[int, BitMap] = field(default_factory=dict)
    """After a patch, by fragment: rows that were deleted by then, so that it has no values for."""

    @staticmethod
    def of(
        snapshot: Snapshot, ids: AbstractBitMap | None = None, key: Collection[int] = ()
    ) -> "ReadSet":
        """Of these fragments, or of all. `key` has the fields that their copy is sorted by."""
        chosen = (
            snapshot.fragments[id_] for id_ in (snapshot.fragment_ids if ids is None else ids)
        )
        fragments = [
            FragmentState(
                f.id, _files(f), f.physical_rows, f.physical_rows - f.num_rows, _updates(f)
            )
            for f in chosen
        ]
        key_fields = sorted({id_ for field in key for id_ in snapshot.fields[field].family})
        return ReadSet(snapshot.version, _types(snapshot), fragments, key_fields)

    def to_json(self) -> dict[str, Any]:
        """Of one that is not patched. `asdict` would take seconds for 100,000 fragments."""
        whole = {"version": self.version, "types": self.types, "key_fields": self.key_fields}
        return {**whole, "fragments": list(map(vars, self.fragments))}

    @staticmethod
    def from_json(saved: dict[str, Any]) -> "ReadSet":
        fragments = [FragmentState(**state) for state in saved["fragments"]]
        return ReadSet(saved["version"], saved["types"], fragments, saved["key_fields"])

    def patched(self, latest: Snapshot, reader: "DeletionReader") -> "ReadSet":
        """What a copy of the rows stands for once it has the `changed_columns` of `latest`."""
        unfilled, fragments = reader.read(latest, self.fragment_ids & latest.fragment_ids), []
        for state in self.fragments:
            now = latest.fragments.get(state.id)
            fragments.append(
                replace(state, files=_files(now), updates=_updates(now)) if now else state
            )
            if not now:
                unfilled[state.id] = BitMap(range(state.rows))
        return replace(self, types=_types(latest), fragments=fragments, unfilled=unfilled)

    @cached_property
    def fragment_ids(self) -> FrozenBitMap:
        return FrozenBitMap(state.id for state in self.fragments)

    def rewritten(self, latest: Snapshot, fields: Collection[int]) -> BitMap:
        """The fragments that are still there, but whose values for these fields may differ."""
        changed = BitMap()
        for state in self.fragments:
            if now := latest.fragments.get(state.id):
                files = _files(now)
                same = files == state.files or _columns(files, fields) == _columns(
                    state.files, fields
                )
                if not same or now.overlays or now.physical_rows != state.rows:
                    changed.add(state.id)
        return changed

    def why_void(self, latest: Snapshot) -> str | None:
        """Why a copy of these rows can no longer be committed, if it cannot."""
        if not self.fragment_ids & latest.fragment_ids:
            return "every fragment was compacted, overwritten or deleted"
        if changed := self.rewritten(latest, self.key_fields & latest.fields.keys()):
            return f"the key's column was rewritten in {len(changed)} fragment(s)"
        if latest.is_legacy and self.changed_columns(latest):
            return "columns changed, and file format 0.1 cannot add them afterwards"
        return None

    def changed_columns(self, latest: Snapshot) -> list[str]:
        """The top-level columns for which a copy of these rows has wrong values, or none."""
        retyped = {
            int(id_) for id_, now in _types(latest).items() if self.types.get(id_, now) != now
        }
        if not retyped and not self.rewritten(latest, latest.fields):
            # A column that was added and dropped again leaves only its mark on the rows' versions.
            # A patch of any column brings those along.
            now = latest.fragments
            marked = any(s.id in now and _updates(now[s.id]) != s.updates for s in self.fragments)
            return latest.dataset.schema.names[:1] if marked else []
        return [
            field.names[0]
            for field in latest.fields.values()
            if len(field.names) == 1
            and (retyped & field.family or self.rewritten(latest, field.family))
        ]

    def why_patch(self, latest: Snapshot, reader: "DeletionReader") -> str | None:
        if columns := self.changed_columns(latest):
            return f"added or rewritten: {', '.join(columns)}"
        return ROWS_RETURNED if reader.rows_returned(self.unfilled, latest) else None

    def why_wasteful(self, latest: Snapshot) -> str | None:
        """Why committing a copy of these rows would be right, but leave much unsorted.

        Rows of a fragment that is gone are marked deleted in the copy. That is right whether they
        were deleted or moved, as they then live on elsewhere.
        """
        rows = {state.id: state.rows - state.deleted for state in self.fragments}
        gone = sum(rows[id_] for id_ in self.fragment_ids - latest.fragment_ids)
        appeared = latest.live_rows(latest.fragment_ids - self.fragment_ids) if gone else 0
        is_much = min(gone, appeared) > _MOST_MOVED * sum(rows.values())
        if is_much and may_have_happened(self.version, latest, "Rewrite", "Restore"):
            return f"a compaction or a restore moved up to {min(gone, appeared):,} rows"
        return None


def may_have_happened(after: int, latest: Snapshot, *operations: str) -> bool:
    """Whether a later version came from one of these operations, or can no longer tell."""
    versions = range(after + 1, latest.version + 1)
    found = in_parallel(partial(_operation, latest.table), versions)
    return any(name is None or name in operations for name in found)


@lru_cache(maxsize=1 << 12)
def _operation(table: Table, version: int) -> str | None:
    try:
        transaction = table.open(version).read_transaction(version)
    except (OSError, ValueError):
        if table.has_version(version):
            raise
        return None
    return type(transaction.operation).__name__ if transaction else None


def _files(fragment: lance.FragmentMetadata) -> list[list[Any]]:
    named = zip(data_file_names(fragment), fragment.files, strict=True)
    return [[name, list(file.fields), list(file.column_indices)] for name, file in named]


def _columns(files: list[list[Any]], fields: Collection[int]) -> dict[int, str]:
    return {id_: path for path, ids, _ in files for id_ in ids if id_ in fields}


def _types(snapshot: Snapshot) -> dict[str, str]:
    """A parent's type leaves its children out, so that dropping one of them changes nothing.

    A new field can take a dropped one's id, so a field's place belongs to its type.
    """
    ids = {field.names: id_ for id_, field in snapshot.fields.items()}
    return {
        str(id_): f"{field.arrow.type if len(field.family) == 1 else field.arrow.type.id}, "
        f"nullable: {field.arrow.nullable}, parent: {ids.get(field.names[:-1])}"
        for id_, field in snapshot.fields.items()
    }


def _updates(fragment: lance.FragmentMetadata) -> int:
    versions = fragment.last_updated_at_version_meta
    return zlib.crc32(versions.json().encode()) if versions else 0


class DeletionReader:
    """Reads deletion files side by side, and each only once however often a commit is retried."""

    def __init__(self) -> None:
        self._read: dict[str | None, BitMap] = {None: BitMap()}

    def read(self, snapshot: Snapshot, fragments: Iterable[int]) -> dict[int, BitMap]:
        names = {id_: _deletion_name(snapshot, id_) for id_ in fragments}
        unread = {name: id_ for id_, name in names.items() if name not in self._read}
        offsets = in_parallel(lambda id_: deleted_offsets(snapshot, id_), unread.values())
        self._read.update(zip(unread, offsets, strict=True))
        return {id_: self._read[name] for id_, name in names.items()}

    def rows_returned(self, deleted: Mapping[int, BitMap], latest: Snapshot) -> bool:
        """Whether a restore brought back any of these rows, which `read` gave earlier."""
        now = self.read(latest, [id_ for id_ in latest.fragment_ids if deleted.get(id_)])
        return any(not deleted[id_] <= offsets for id_, offsets in now.items())


def _deletion_name(snapshot: Snapshot, fragment_id: int) -> str | None:
    fragment = snapshot.fragments[fragment_id]
    return deletion_file(snapshot, fragment).name if fragment.deletion_file else None
