"""Makes one segment out of an index's segments and its unindexed rows, for merges and remaps."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import compress

from pyroaring import AbstractBitMap, BitMap, FrozenBitMap

from raylance.errors import InvariantError
from raylance.indices.codec import Codec, SegmentSpec, Source, Written
from raylance.indices.dead_entries import why_too_many_dead
from raylance.indices.ivf.files import known_files
from raylance.indices.lance_builder import Builder
from raylance.indices.registry import codec_for
from raylance.indices.remap import AddressMap, Moves, holds_row_ids
from raylance.storage.location import Location
from raylance.table.segments import Segment
from raylance.table.snapshot import Snapshot


def largest(snapshot: Snapshot, segments: Sequence[Segment]) -> Segment:
    """The segment whose model wins, so that the fewest rows are encoded again."""
    return max(segments, key=lambda segment: snapshot.live_rows(segment.coverage))


def model_bytes(snapshot: Snapshot, name: str) -> int:
    """What each segment of the index repeats: centroids and a codebook."""
    model = largest(snapshot, snapshot.indices[name])
    if model.kind != "vector" or codec_for(model) is None:
        return 0
    files = known_files(model.folder)
    return int(files.centroids.nbytes) + sum(map(len, files.quantizer_buffers))


def segment_bytes(snapshot: Snapshot, name: str, rows: int) -> int:
    """An estimate for a segment of so many rows, from the index's largest."""
    model, fixed = largest(snapshot, snapshot.indices[name]), model_bytes(snapshot, name)
    return fixed + max(size_of(model) - fixed, 0) * rows // max(
        snapshot.live_rows(model.coverage), 1
    )


@lru_cache(maxsize=256)
def size_of(segment: Segment) -> int:
    """The manifest lists no files for a segment that came with a rewrite."""
    return segment.size or segment.with_files_listed().size


@dataclass(frozen=True)
class Inputs:
    """Which segment speaks for each wanted fragment."""

    model: Segment
    codec: Codec | None
    shares: dict[Segment, FrozenBitMap]
    tail: FrozenBitMap
    """Fragments that no segment of the model covers."""

    @staticmethod
    def choose(
        snapshot: Snapshot, name: str, wanted: AbstractBitMap, spare: Sequence[Segment] = ()
    ) -> "Inputs":
        """`spare` are uncommitted segments that may save indexing some fragments again."""
        model = largest(snapshot, snapshot.indices[name])
        codec = codec_for(model)
        others = [
            s for s in [*snapshot.indices[name], *spare] if s is not model and s.coverage & wanted
        ]
        usable = model.folder.ask_each(partial(_mixes, codec, model), others)
        shares, tail = {}, BitMap(wanted)
        for segment in [model, *compress(others, usable)]:
            if share := tail & segment.coverage:
                shares[segment] = FrozenBitMap(share)
                tail -= share
        return Inputs(model, codec, shares, FrozenBitMap(tail))

    def without_dead_entries(self, snapshot: Snapshot, is_rewrite: bool) -> "Inputs":
        """Postings and graphs cannot drop entries. Where many are dead, rows are indexed anew."""
        if self.codec and self.codec.merges(self.model):
            return self
        shares = {
            segment: share
            for segment, share in self.shares.items()
            if not why_too_many_dead(snapshot, segment, share, is_rewrite)
        }
        anew = (self.shares[segment] for segment in self.shares.keys() - shares.keys())
        return Inputs(
            self.model, self.codec, shares, FrozenBitMap.union(self.tail, self.tail, *anew)
        )

    def with_tail_built(self, builder: Builder) -> "Inputs":
        parts = builder.parts(self.model, self.tail)
        if not all(_mixes(self.codec, self.model, part) for part in parts):
            raise InvariantError(f"Lance did not keep the model of index {self.model.name}.")
        shares = {part: part.coverage & self.tail for part in parts}
        return Inputs(self.model, self.codec, {**self.shares, **shares}, FrozenBitMap())

    def merged_by_lance(self, builder: Builder) -> Segment:
        if builder.snapshot.has_pending_remap and self.model.kind != "vector":
            # Lance would keep text that was replaced since, and Bloom filters of the old fragments.
            return builder.whole(self.model, FrozenBitMap.union(self.tail, *self.shares.values()))
        listed = builder.snapshot.indices[self.model.name]
        refused = [s for s in self.shares if _lance_cannot_merge(builder.snapshot, s)]
        tail = FrozenBitMap.union(self.tail, *(self.shares[s] for s in refused))
        committed = [s for s in self.shares if s in listed and s not in refused]
        uncommitted = [segment for segment in self.shares if segment not in listed]
        return builder.whole(self.model, tail, committed, uncommitted)

    def moves(self, snapshot: Snapshot, share: FrozenBitMap, to: AddressMap | None = None) -> Moves:
        return Moves(snapshot, share, holds_row_ids(snapshot, self.model), to)


def _lance_cannot_merge(snapshot: Snapshot, segment: Segment) -> bool:
    """A full-text segment that a clone or branch has from its parent; n-grams of retired rows."""
    if segment.kind == "inverted":
        return segment.folder.root != snapshot.table.uri
    return segment.kind == "ngram" and not segment.coverage <= snapshot.fragment_ids


def _mixes(codec: Codec | None, model: Segment, segment: Segment) -> bool:
    if segment.kind != model.kind or segment.fields != model.fields:
        return False
    if codec is None:  # we cannot tell whether two such vector segments share a quantizer
        return model.kind != "vector" and segment.version == model.version
    return codec.recognizes(segment) and codec.model_of(segment) == codec.model_of(model)


def write_segment(
    builder: Builder,
    inputs: Inputs,
    target: Segment,
    scratch: Location,
    memory_budget: int,
    address_map: AddressMap | None = None,
) -> Written:
    """Write the files of `target` through the codec."""
    snapshot, codec = builder.snapshot, inputs.codec
    assert codec is not None
    if not codec.merges(inputs.model) and (inputs.tail or len(inputs.shares) > 1):
        merged = inputs.merged_by_lance(builder)
        if not codec.recognizes(merged):
            raise InvariantError(f"Lance merged index {merged.name} into an unknown layout.")
        share = FrozenBitMap.union(inputs.tail, *inputs.shares.values())
        inputs = Inputs(merged, codec, {merged: share}, FrozenBitMap())
    elif inputs.tail and not codec.scans_tail:
        inputs = inputs.with_tail_built(builder)
    spec = SegmentSpec(
        snapshot=snapshot,
        model=inputs.model,
        sources=tuple(
            Source(segment, inputs.moves(snapshot, share, address_map))
            for segment, share in inputs.shares.items()
        ),
        tail=inputs.moves(snapshot, inputs.tail, address_map) if inputs.tail else None,
        target=target.folder,
        scratch=scratch,
        memory_budget=memory_budget,
    )
    return codec.write(builder.engine, spec)


def check_entries(name: str, written: Written, least: int, most: int) -> None:
    if written.entries is not None and not least <= written.entries <= most:
        raise InvariantError(
            f"Index {name} would have {written.entries:,} entries for {least:,} rows, so it was "
            "not committed. Run `raylance verify`: its present segments may be damaged."
        )
