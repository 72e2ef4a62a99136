"""Indices and their segments, as the manifest lists them."""

import time
import uuid
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime

import lance
from pyroaring import AbstractBitMap, BitMap, FrozenBitMap

from raylance.format import protos
from raylance.storage.location import Location, in_parallel

FRAGMENT_REUSE = "__lance_frag_reuse"
WRITE_AHEAD_LOG = "__lance_mem_wal"


@dataclass(frozen=True)
class Segment:
    uuid: str
    name: str
    fields: tuple[int, ...]
    type_url: str
    details: bytes = field(repr=False)
    version: int
    """The version of the index format."""
    built_at: int
    """The table version that it was built from."""
    coverage: FrozenBitMap
    """The fragments that it claims, retired ones included."""
    folder: Location
    size: int
    """Bytes of its files, or 0 where the manifest does not say."""
    metadata: bytes = field(repr=False)
    """Lance's own serialized record of it."""

    @staticmethod
    def parse(metadata: bytes, indices_folder: Location) -> "Segment":
        parsed = protos.message("IndexMetadata", metadata)
        name = str(uuid.UUID(bytes=parsed.uuid.value))
        bitmap = parsed.fragment_bitmap
        return Segment(
            uuid=name,
            name=parsed.name,
            fields=tuple(parsed.fields),
            type_url=parsed.details.type_url,
            details=parsed.details.value,
            version=parsed.index_version,
            built_at=parsed.dataset_version,
            coverage=FrozenBitMap.deserialize(bitmap) if bitmap else FrozenBitMap(),
            folder=indices_folder / name,
            size=sum(file.size for file in parsed.files),
            metadata=metadata,
        )

    @staticmethod
    def from_lance(index: lance.Index, root: Location) -> "Segment":
        """A segment that Lance has just built in the table at `root`."""
        parsed = protos.message("IndexMetadata")
        parsed.uuid.value = uuid.UUID(index.uuid).bytes
        parsed.name, parsed.index_version = index.name, index.index_version
        parsed.fields.extend(index.fields)
        parsed.dataset_version, parsed.created_at = index.dataset_version, _now()
        parsed.fragment_bitmap = BitMap(index.fragment_ids).serialize()
        parsed.details.type_url, parsed.details.value = index.index_details or ("", b"")
        return Segment.parse(parsed.SerializeToString(), root / "_indices")

    def to_text(self) -> str:
        return self.metadata.hex()

    @staticmethod
    def from_text(text: str, root: Location) -> "Segment":
        return Segment.parse(bytes.fromhex(text), root / "_indices")

    @property
    def kind(self) -> str:
        """`vector`, `btree`, `bitmap`, `labellist`, `inverted`, `zonemap`, and so on."""
        return self.type_url.rpartition(".")[2].lower().removesuffix("indexdetails")

    def successor(self, root: Location, coverage: AbstractBitMap) -> "Segment":
        """A segment of the same index and format, whose files are still to be written."""
        parsed = protos.message("IndexMetadata", self.metadata)
        parsed.uuid.value = uuid.uuid4().bytes
        parsed.fragment_bitmap = coverage.serialize()
        parsed.created_at = _now()
        parsed.ClearField("base_id")
        parsed.ClearField("files")
        return Segment.parse(parsed.SerializeToString(), root / "_indices")

    def covering(self, coverage: AbstractBitMap) -> "Segment":
        parsed = protos.message("IndexMetadata", self.metadata)
        parsed.fragment_bitmap = coverage.serialize()
        return replace(self, coverage=FrozenBitMap(coverage), metadata=parsed.SerializeToString())

    def of_version(self, version: int) -> "Segment":
        parsed = protos.message("IndexMetadata", self.metadata)
        parsed.index_version = version
        return replace(self, version=version, metadata=parsed.SerializeToString())

    def with_files_listed(self) -> "Segment":
        """With its files' names and sizes recorded, which saves every reader those requests."""
        parsed = protos.message("IndexMetadata", self.metadata)
        parsed.ClearField("files")
        names = sorted(self.folder.files())
        sizes = in_parallel(lambda name: (self.folder / name).size(), names)
        for name, size in zip(names, sizes, strict=True):
            parsed.files.add(path=name, size=size)
        return replace(self, size=sum(sizes), metadata=parsed.SerializeToString())

    @property
    def files(self) -> list[Location]:
        """The files that its record lists."""
        parsed = protos.message("IndexMetadata", self.metadata)
        return [self.folder / file.path for file in parsed.files]

    def to_lance(self, built_at: int | None = None) -> lance.Index:
        parsed = protos.message("IndexMetadata", self.metadata)
        created_at = datetime.fromtimestamp(parsed.created_at / 1000, UTC)
        return lance.Index(
            uuid=self.uuid,
            name=self.name,
            fields=list(self.fields),
            dataset_version=built_at or self.built_at,
            fragment_ids=set(self.coverage),
            index_version=self.version,
            created_at=created_at if parsed.created_at else None,
            base_id=parsed.base_id if parsed.HasField("base_id") else None,
            files=[lance.IndexFile(file.path, file.size) for file in parsed.files] or None,
            index_details=(self.type_url, self.details) if self.type_url else None,
        )


def _now() -> int:
    """In milliseconds, as the manifest has it."""
    return time.time_ns() // 1_000_000


def coverage_of(segments: Iterable[Segment]) -> BitMap:
    return BitMap.union(BitMap(), *(segment.coverage for segment in segments))


def one_covers(segments: Iterable[Segment], fragments: AbstractBitMap) -> bool:
    return any(fragments <= segment.coverage for segment in segments)
