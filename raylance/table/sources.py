"""The ways to name a table: an address, an open dataset, a LanceDB table, a namespace's entry."""

import asyncio
import inspect
import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol, TypeAlias, runtime_checkable

import lance

from raylance.errors import (
    InvalidInputError,
    StorageError,
    UnsupportedTableError,
    describe,
    with_retries,
)
from raylance.table import internals, s3
from raylance.table.lease import Fetch, leased
from raylance.table.location import Location


@runtime_checkable
class LanceDBTable(Protocol):
    def to_lance(self) -> Any: ...

    def checkout_latest(self) -> Any: ...


TableLike: TypeAlias = str | os.PathLike[str] | lance.LanceDataset | LanceDBTable


@dataclass(frozen=True)
class Source:
    address: str = field(repr=False)
    options: Mapping[str, str] = field(default_factory=dict, repr=False)
    """Those that it was opened with."""
    vend: Fetch = dict
    """Gives the options that its namespace hands out just now."""
    base_store_params: Mapping[str, Mapping[str, str]] = field(default_factory=dict, repr=False)

    def root(self, uri: str, given: Mapping[str, str]) -> Location:
        """The table's folder, with the options of each of its stores."""
        bases = tuple(
            (path, leased(partial(s3.settle_base, own) if s3.serves(path) else partial(dict, own)))
            for path, own in self.base_store_params.items()
        )
        return Location(uri, leased(partial(self._options, uri, given)), bases=bases)

    def _options(self, uri: str, given: Mapping[str, str]) -> dict[str, str]:
        layers = self.options, given, self.vend()
        options = s3.settle(*layers) if s3.serves(uri) else {**layers[0], **given, **layers[2]}
        return s3.settle_scoped(options)


def resolve(source: TableLike | None, client: Any, table_id: str | Sequence[str] | None) -> Source:
    if client is not None or table_id is not None:
        if source is not None or client is None or table_id is None:
            raise InvalidInputError(
                "Name the table either by `uri`, or by both `namespace_client` and `table_id`."
            )
        return _in_namespace(client, [table_id] if isinstance(table_id, str) else table_id)
    if isinstance(source, LanceDBTable):
        source = dataset_of(source)
    if isinstance(source, lance.LanceDataset):
        return _of_dataset(source)
    if not isinstance(source, str | os.PathLike) or not os.fspath(source).strip():
        raise InvalidInputError(
            "Name the table by a URI, a path, a lance.LanceDataset or a LanceDB table, or by "
            "`namespace_client` and `table_id`."
        )
    return Source(os.fspath(source))


def dataset_of(table: LanceDBTable) -> lance.LanceDataset:
    try:
        try:
            return _awaited(table.to_lance())
        except (OSError, ValueError):  # a cleanup may have removed the version that it was at
            _awaited(table.checkout_latest())
            return _awaited(table.to_lance())
    except NotImplementedError as error:
        raise UnsupportedTableError(
            "This LanceDB table is behind a service, and raylance needs to reach its files."
        ) from error
    except Exception as error:
        raise StorageError(f"The LanceDB table cannot be opened: {describe(error, {})}") from error


def _awaited(result: Any) -> Any:
    if not inspect.iscoroutine(result):
        return result
    with ThreadPoolExecutor(1) as thread:  # the caller's may be running an event loop
        return thread.submit(asyncio.run, result).result()


def _of_dataset(dataset: lance.LanceDataset) -> Source:
    client, table_id = internals.namespace(dataset)
    vend = dict if client is None else _in_namespace(client, table_id).vend
    options, of_bases = internals.storage_options(dataset), internals.base_store_params(dataset)
    return Source(_branch_address(dataset), options, vend, of_bases)


def _branch_address(dataset: lance.LanceDataset) -> str:
    """A dataset's `uri` stays as it was when another branch is checked out."""
    address = str(dataset.uri).rstrip("/")
    if "/tree/" in address:
        folders = (f"/tree/{name}" for name in dataset.branches.list())
        address = address.removesuffix(max(filter(address.endswith, folders), key=len, default=""))
    branch = internals.branch(dataset)
    return f"{address}/tree/{branch}" if branch else address


def _in_namespace(client: Any, table_id: Any) -> Source:
    if not hasattr(client, "describe_table"):
        raise InvalidInputError("namespace_client must come from lance_namespace.connect(...).")
    names = list(table_id) if isinstance(table_id, Sequence) else []
    if not names or not all(isinstance(name, str) and name for name in names):
        raise InvalidInputError(f"table_id={table_id!r} must be names, like ['sales', 'docs'].")
    entry = _describe_table(client, names)
    if entry.managed_versioning:
        raise UnsupportedTableError(
            f"A namespace manages the versions of {names}, and raylance commits only through "
            "the table's own storage. Nothing was changed."
        )
    if not entry.location:
        raise UnsupportedTableError(f"The namespace does not say where the files of {names} are.")
    unused = [entry]

    def vend() -> dict[str, str]:
        fresh = unused.pop() if unused else _describe_table(client, names)
        return dict(fresh.storage_options or {})

    return Source(entry.location, vend=vend)


def _describe_table(client: Any, names: list[str]) -> Any:
    from lance_namespace import DescribeTableRequest, TableNotFoundError  # slow to import

    try:
        return with_retries(client.describe_table, DescribeTableRequest(id=names))
    except TableNotFoundError as error:
        raise InvalidInputError(f"The namespace has no table {names}.") from error
    except Exception as error:
        reason = describe(error, {})
        raise StorageError(f"The namespace did not describe {names}: {reason}") from error
