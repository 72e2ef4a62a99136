"""Finds segments that hold too many entries of rows that are gone. Nothing here writes.

Queries never return such rows. But the entries take space, and in a full-text index they count in
each word's document frequency, and so in BM25 scores.

A partial upsert or a backfill takes a fragment out of a segment's coverage, and leaves its entries.
Lance hides those only while no segment of the index covers the fragment, so whatever covers it
again must replace that segment. With stable row ids, and for other kinds, Lance masks each segment.
"""

import math
import threading
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from cachetools import LRUCache, cached
from lance.query import DocumentGranularity, MatchQuery
from pyroaring import AbstractBitMap, FrozenBitMap

from raylance.format.internals import RowIdSequence
from raylance.indices import inverted
from raylance.indices.codec import codec_for
from raylance.indices.inverted import tokenizer
from raylance.indices.kinds import kind_of
from raylance.indices.remap import RowRemapper, holds_row_ids
from raylance.kernels.arrays import GONE, U64, values_of
from raylance.table.deletions import deleted_offsets
from raylance.table.segments import Segment, coverage_of
from raylance.table.snapshot import Snapshot

_MOST_DEAD_ENTRIES = 0.1
_MOST_DEAD_DOCUMENTS = 0.01
_MOST_UNREADABLE_DOCUMENTS = 0.001
"""Dead documents whose effect on scores cannot be checked, as when their text is gone too."""
_MOST_SCORE_ERROR = 0.005
_PART_BUDGET, _MOST_PARTS = 64 << 20, 16
_SOON_READ_BYTES, _NEAR_BYTES = 4 << 20, 128 << 10
_DEAD_SAMPLE, _LIVE_SAMPLE, _MOST_WORDS = 64, 256, 128
_CHEAPLY_REBUILT, _LEAST_DEAD_WITH_A_WORD = 100_000, 3
"""Upkeep of a larger segment checks only words that so many deleted documents have. Otherwise
each deleted row of natural text would have it rebuilt."""
_Tokenizer = Callable[[str], list[str]]


@dataclass(frozen=True)
class _Dead:
    """The dead entries of a few evenly spread parts of a segment."""

    ids: U64
    seen: int
    """The number of entries in those parts."""
    entries: int
    """The number of entries in the whole segment."""


def _cache_key(
    snapshot: Snapshot,
    segment: Segment,
    fragments: FrozenBitMap | None = None,
    is_rewrite: bool = False,
) -> tuple[object, ...]:
    """All that `why_too_many_dead` depends on. Upkeep asks again after each of its commits."""
    covered = segment.coverage & snapshot.fragment_ids if fragments is None else fragments
    rows = snapshot.live_rows(covered)
    return snapshot.table.call, segment.uuid, covered, rows, is_rewrite, *snapshot.pending_remaps


@cached(LRUCache(64), _cache_key, threading.Lock())
def why_too_many_dead(
    snapshot: Snapshot,
    segment: Segment,
    fragments: FrozenBitMap | None = None,
    is_rewrite: bool = False,
) -> str | None:
    """Why the segment must be rid of its dead entries, if it must.

    Only the live rows of `fragments` count as alive; by default, those of all that it covers. A
    rewrite drops the text of deleted rows, so it may keep fewer of their documents.
    """
    covered = segment.coverage & snapshot.fragment_ids if fragments is None else fragments
    if not _can_count(segment):
        share = _retired_share(snapshot, segment) if covered else 0
        estimate = f"about {share:.0%} of a segment's entries are of fragments that are gone"
        return estimate if share > _MOST_DEAD_ENTRIES else None
    if not (dead := _find_dead(snapshot, segment, covered)):
        return None
    is_text = kind_of(segment).is_full_text
    most = _MOST_DEAD_DOCUMENTS if is_text else _MOST_DEAD_ENTRIES
    if (share := len(dead.ids) / dead.seen) > most:
        return f"{share:.0%} of a segment's entries are of rows that are gone"
    if not is_text:
        return None
    if not (words_of := _tokenizer_of(snapshot, segment)):
        return _why_orphaned(dead, 0)
    readable = _deleted_rows(snapshot, segment, covered, dead.ids)
    if reason := _why_orphaned(dead, 0 if is_rewrite else len(readable)):
        return reason
    least = 1 if is_rewrite or dead.entries <= _CHEAPLY_REBUILT else _LEAST_DEAD_WITH_A_WORD
    if _skews_scores(snapshot, segment, words_of, readable, dead.entries / dead.seen, least):
        return "deleted documents still count in scores, and skew those of some words"
    return None


def why_too_many_orphaned(snapshot: Snapshot, segment: Segment) -> str | None:
    """Why a full-text segment is wrong, counting only documents that no fragment has any more."""
    covered = segment.coverage & snapshot.fragment_ids
    if not kind_of(segment).is_full_text or not (dead := _find_dead(snapshot, segment, covered)):
        return None
    return _why_orphaned(dead, len(_deleted_rows(snapshot, segment, covered, dead.ids)))


def _why_orphaned(dead: _Dead, readable: int) -> str | None:
    if (share := (len(dead.ids) - readable) / dead.seen) <= _MOST_UNREADABLE_DOCUMENTS:
        return None
    return f"{share:.1%} of a segment's documents are gone, and still count in scores"


def _can_count(segment: Segment) -> bool:
    kind = kind_of(segment)
    return kind.counts_dead_entries and (kind.is_full_text or codec_for(segment) is not None)


def _retired_share(snapshot: Snapshot, segment: Segment) -> float:
    """Estimate the share of a segment's rows that lay in fragments which the table has lost.

    Deleted rows of other fragments need no estimate: as many have their fragment compacted.
    """
    if not (retired := segment.coverage - snapshot.fragment_ids):
        return 0
    rows = [snapshot.fragments[id_].physical_rows for id_ in segment.coverage - retired]
    try:
        then = snapshot.table.at(segment.built_at)
        # Lance's merges keep the ids of retired fragments, though not their entries.
        known = then.live_rows(retired)
        unknown = len(retired) - retired.rank(then.manifest.max_fragment_id)
    except (OSError, ValueError):
        if snapshot.table.has_version(segment.built_at):
            raise
        known, unknown = 0, len(retired)
    dead = known + unknown * float(np.median(rows))
    return dead / (dead + sum(rows))


def _find_dead(snapshot: Snapshot, segment: Segment, fragments: FrozenBitMap) -> _Dead | None:
    """Sample the dead entries. None if there are none, or the entry count shows that few are."""
    rows = snapshot.live_rows(fragments)
    kind = kind_of(segment)
    # Every full-text layout lists its documents alike, also those that we cannot remap.
    if not rows or not (codec := inverted.CODEC if kind.is_full_text else codec_for(segment)):
        return None
    entries = codec.count_entries(segment)
    if kind.is_full_text:
        has_deletions = any(snapshot.fragments[id_].deletion_file for id_ in fragments)
        are_few = entries == rows and fragments == segment.coverage and not has_deletions
    else:
        are_few = entries * (1 - _MOST_DEAD_ENTRIES) <= rows
    if are_few or not entries:
        return None
    remapper = RowRemapper(snapshot, fragments, holds_row_ids(snapshot, segment))
    parts, dead, seen = codec.parts(segment, _PART_BUDGET), [np.empty(0, np.uint64)], 0
    for part in parts[:: math.ceil(len(parts) / _MOST_PARTS)]:
        for batch in codec.entries(segment, part):
            dead.append(batch.ids[remapper(batch.ids) == GONE])
            seen += len(batch.ids)
    return _Dead(np.concatenate(dead), seen, entries) if any(map(len, dead)) else None


def _deleted_rows(snapshot: Snapshot, segment: Segment, fragments: FrozenBitMap, ids: U64) -> U64:
    """The addresses of those of these dead entries whose rows are only marked as deleted."""
    addresses, stored = [np.empty(0, np.uint64)], [np.empty(0, np.uint64)]
    for fragment in (snapshot.fragments[id_] for id_ in fragments):
        if fragment.deletion_file:
            offsets = values_of(deleted_offsets(snapshot, fragment.id))
            addresses.append(np.uint64(fragment.id << 32) | offsets)
            if holds_row_ids(snapshot, segment):
                row_ids = RowIdSequence.from_inline_metadata(fragment.row_id_meta)
                stored.append(row_ids.to_pyarrow().to_numpy()[offsets])
            else:
                stored.append(addresses[-1])
    found: U64 = np.concatenate(addresses)[np.isin(np.concatenate(stored), ids)]
    return found


def _tokenizer_of(snapshot: Snapshot, segment: Segment) -> _Tokenizer | None:
    """The index's tokenizer, if a scan can select its documents and a query name each word.

    That leaves out JSON, fields below a list, and tokenizers that load a dictionary for each text.
    """
    id_, described = segment.fields[0], snapshot.dataset.describe_indices()
    settings = next(dict(index.details) for index in described if index.name == segment.name)
    parents = (f for key, f in snapshot.fields.items() if key != id_ and id_ in f.family)
    if (
        pa.types.is_large_binary(snapshot.fields[id_].arrow.type)
        or not all(pa.types.is_struct(parent.arrow.type) for parent in parents)
        or settings.get("document_granularity", "row") != "row"
        or settings.get("lance_tokenizer") not in (None, "text")
        or str(settings.get("base_tokenizer")).startswith(("jieba", "lindera"))
    ):
        return None
    return tokenizer(settings | {"stem": False})  # a query stems its word, and must do so only once


def _skews_scores(
    snapshot: Snapshot,
    segment: Segment,
    words_of: _Tokenizer,
    deleted: U64,
    multiplier: float,
    least: int,
) -> bool:
    """Whether deleted documents skew the score of some word that is more common in them.

    Each of `deleted` stands for `multiplier` documents. A word must be in `least` sampled ones.
    """
    if len(deleted) < least:
        return False
    dataset, path = snapshot.dataset, snapshot.field_paths[segment.fields[0]]
    sample = deleted[:: math.ceil(len(deleted) / _DEAD_SAMPLE)]
    in_dead = _document_frequencies(words_of, _deleted_texts(snapshot, segment, sample))
    live = dataset.head(_LIVE_SAMPLE, columns=[path]).column(0).to_pylist()
    in_live = _document_frequencies(words_of, live)
    suspects = [
        (word, count * multiplier * len(deleted) / len(sample))
        for word, count in in_dead.most_common()
        if count >= least and count / len(sample) > 2 * in_live[word] / len(live)
    ]
    rows = snapshot.live_rows(snapshot.fragment_ids)
    for word, dead in suspects[:_MOST_WORDS]:
        enough = math.ceil(2 * dead / _MOST_SCORE_ERROR)  # beside so many, the dead do not matter
        query = MatchQuery(word, path, document_granularity=DocumentGranularity.ROW)
        matches = dataset.to_table(
            ["_score"], full_text_query=query, limit=enough, fast_search=True
        ).num_rows
        if 0 < matches < enough:
            skewed = _idf(rows + multiplier * len(deleted), matches + dead)
            if abs(skewed / _idf(rows, matches) - 1) > _MOST_SCORE_ERROR:
                return True
    return False


def _deleted_texts(snapshot: Snapshot, segment: Segment, addresses: U64) -> list[Any]:
    """Read deleted documents. Only a scan can, so near ones share one."""
    dataset, path = snapshot.dataset, snapshot.field_paths[segment.fields[0]]
    # An index is about as large as its text.
    near = _NEAR_BYTES * snapshot.live_rows(segment.coverage) // segment.size if segment.size else 0
    addresses = np.sort(addresses)
    groups = np.split(addresses, np.flatnonzero(np.diff(addresses) > min(near, 1 << 16)) + 1)

    def texts_at(group: U64) -> list[Any]:
        first, offsets = int(group[0]), group - group[0]
        rows = dataset.scanner(
            [path],
            fragments=[dataset.get_fragment(first >> 32)],
            offset=first & 0xFFFFFFFF,
            limit=int(offsets[-1]) + 1,
            with_row_id=True,
            include_deleted_rows=True,
        )
        return list(rows.to_table().column(0).take(offsets).to_pylist())

    return [text for texts in snapshot.table.root.ask_each(texts_at, groups) for text in texts]


def _document_frequencies(words_of: _Tokenizer, documents: Iterable[Any]) -> Counter[str]:
    """Count the documents that have each word. A document is a text, a list of texts or null."""
    texts = (" ".join(filter(None, d)) if isinstance(d, list) else d or "" for d in documents)
    words = (dict.fromkeys(words_of(text)) for text in texts)
    return Counter(word for distinct in words for word in distinct)


def _idf(documents: float, matches: float) -> float:
    return math.log1p((max(documents - matches, 0) + 0.5) / (matches + 0.5))


def outdated_segments(
    snapshot: Snapshot, name: str, fragments: AbstractBitMap, memory_budget: int
) -> list[Segment]:
    """The full-text segments that may hold stale entries for these fragments' unindexed rows."""
    segments = snapshot.indices[name]
    unindexed = (snapshot.fragment_ids & fragments) - coverage_of(segments)
    if not unindexed or not kind_of(segments[0]).is_full_text or snapshot.has_stable_row_ids:
        return []
    # A deferred remap leads entries to fragments that are younger than their segment.
    # Small segments are sooner read than dated.
    are_read = snapshot.has_pending_remap or all(0 < s.size <= _SOON_READ_BYTES for s in segments)
    older = set() if are_read else _made_before(snapshot, unindexed.min())
    return [
        segment
        for segment in segments
        if segment.uuid not in older and _may_hold(snapshot, segment, unindexed, memory_budget)
    ]


def _made_before(snapshot: Snapshot, fragment: int) -> set[str]:
    """The ids of some segments that are older than the fragment, as large ones mostly are."""
    with suppress(OSError, ValueError):  # a cleanup has removed the version
        for power in range((snapshot.version - 1).bit_length()):
            earlier = Snapshot(snapshot.table, snapshot.table.open(snapshot.version - (1 << power)))
            if earlier.manifest.max_fragment_id < fragment:
                return {segment.uuid for segment in earlier.segments}
    return set()


def _may_hold(
    snapshot: Snapshot, segment: Segment, unindexed: FrozenBitMap, memory_budget: int
) -> bool:
    if not (codec := codec_for(segment)):
        return True
    in_unindexed = RowRemapper(snapshot, unindexed)
    return any(
        (in_unindexed(entries.ids) != GONE).any()
        for part in codec.parts(segment, memory_budget)
        for entries in codec.entries(segment, part)
    )
