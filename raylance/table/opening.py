"""From what a user names to a table that is safe to work on."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TypeAlias
from urllib.parse import unquote, urlsplit

import lance

from raylance.errors import InvalidInputError, UnsupportedTableError, with_retries
from raylance.table import internals
from raylance.table.location import Location
from raylance.table.segments import WRITE_AHEAD_LOG
from raylance.table.snapshot import Snapshot, Table

TableLike: TypeAlias = str | os.PathLike[str] | lance.LanceDataset

# Manifest feature flags by bit: deletion files, stable row ids, the v2 format, table config,
# base paths, inline transactions, and one that Lance sets beside stable row ids.
_SAFE_FLAGS = sum(1 << bit for bit in (0, 1, 2, 3, 4, 5, 18))
_FEATURES = {
    6: "data overlay files",
    7: "indices with covering fields",
    8: "data files of mixed format versions",
    9: "a fragment-reuse index beside stable row ids",
    11: "row ids spilled to data files",
    12: "a fragment tree",
    13: "indices with covering fields",
}


def locate(source: TableLike, storage_options: Mapping[str, object] | None) -> Table:
    """Every spelling of one table's address gives the same URI."""
    options = {key: _option_text(value) for key, value in (storage_options or {}).items()}
    if isinstance(source, lance.LanceDataset):
        if internals.has_managed_versions(source):
            raise UnsupportedTableError("A namespace manages this table's versions.")
        options = {**internals.storage_options(source), **options}
        source = source.uri
    if not isinstance(source, str | os.PathLike) or not os.fspath(source).strip():
        raise InvalidInputError("Name the table by a URI, a path or a lance.LanceDataset.")
    uri = os.fspath(source)
    scheme, is_url, rest = uri.strip().partition("://")
    if not is_url:
        uri = str(Path(uri).expanduser().resolve())
    elif scheme.lower() == "file":
        uri = str(Path(unquote(rest.removeprefix("localhost"))).resolve())
    elif scheme.lower() in ("memory", "shared-memory") or "+" in scheme:
        raise UnsupportedTableError(f"raylance cannot commit safely to {scheme}:// tables.")
    elif urlsplit(uri).password or urlsplit(uri).query:
        raise InvalidInputError("Give credentials and settings in storage_options, not in the URI.")
    else:
        uri = f"{scheme.lower()}://{rest.rstrip('/')}"
    return Table(Location(uri, tuple(options.items())))


def _option_text(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def open_latest(table: Table) -> Snapshot:
    try:
        return with_retries(table.latest)
    except ValueError as error:
        if "was not found" not in str(error):
            raise
        raise InvalidInputError(
            f"There is no Lance table at {table.uri}. Name the folder that holds `_versions`."
        ) from error


def refuse_unknown_features(snapshot: Snapshot) -> None:
    flags = (snapshot.manifest.reader_flags | snapshot.manifest.writer_flags) & ~_SAFE_FLAGS
    found = [
        _FEATURES.get(bit, f"feature flag {1 << bit}") for bit in range(64) if flags >> bit & 1
    ]
    if any(segment.name == WRITE_AHEAD_LOG for segment in snapshot.segments):
        found.insert(0, f"a write-ahead log ({WRITE_AHEAD_LOG})")
    if found:
        raise UnsupportedTableError(
            f"{snapshot.table.uri} has {found[0]}, which raylance has not shown to be safe. "
            "Nothing was changed."
        )


def find_field(snapshot: Snapshot, text: str, candidates: list[str]) -> int:
    """The id of the field with this path. Backquotes and case matter only if it is ambiguous."""
    paths = snapshot.field_paths
    loose = text.strip().replace("`", "")
    for matches in (
        [id_ for id_, path in paths.items() if path == text],
        [id_ for id_, field in snapshot.fields.items() if ".".join(field.names) in (text, loose)],
        [id_ for id_, path in paths.items() if path.replace("`", "").lower() == loose.lower()],
    ):
        if len(matches) == 1:
            return matches[0]
        if matches:
            listed = ", ".join(paths[id_] for id_ in matches)
            raise InvalidInputError(f"{text!r} could be any of these columns: {listed}.")
    raise InvalidInputError(
        f"The table has no column {text!r}. "
        f"Its vector columns are: {', '.join(candidates) or 'none'}."
    )
