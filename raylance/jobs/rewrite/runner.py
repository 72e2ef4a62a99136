"""One rewrite: sort the rows, carry the indices, and commit both in one version."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property, partial
from itertools import groupby

from pyroaring import FrozenBitMap

from raylance.commit import metadata
from raylance.commit.conflicts import DeletionReader, ReadSet
from raylance.commit.rewrite import Rewrite, check_rows, publish
from raylance.errors import (
    FILES_GONE,
    ROWS_RETURNED,
    VERSION_GONE,
    ConflictError,
    RaylanceError,
    StaleColumnsError,
    StaleIndexError,
    StaleRowsError,
)
from raylance.indices.formats import refused_indices
from raylance.indices.remap import RowAddressMap
from raylance.jobs.checkpoints import Workspace, digest, remove_void_workspaces, removed_if_hopeless
from raylance.jobs.merge_indices.planner import plan_scoped_merge, with_dead_entries
from raylance.jobs.merge_indices.runner import merge_indices
from raylance.jobs.rewrite.binary_copy import copy_rows
from raylance.jobs.rewrite.catch_up_columns import patch_columns
from raylance.jobs.rewrite.planner import NoWork, RewritePlan, plan_rewrite
from raylance.jobs.rewrite.remap_indices import IndexRemapper, merge_first, must_merge_first
from raylance.jobs.rewrite.shuffle.runner import NewFragments, refuse_oversized_rows, shuffle_rows
from raylance.report import Report
from raylance.runtime.job import Job
from raylance.runtime.retry import with_retries
from raylance.storage.location import Location, missing
from raylance.table.file_sizes import fragment_sizes
from raylance.table.properties import Run
from raylance.table.segments import coverage_of
from raylance.table.snapshot import Snapshot, Table

_ROW_ATTEMPTS, _INDEX_ATTEMPTS = 4, 8


@dataclass(frozen=True)
class Rewritten:
    rewrite: Rewrite
    shuffle_rounds: int
    merged_bytes: int
    """Of the segments that had to be merged first."""
    snapshot: Snapshot

    @property
    def rows(self) -> int:
        return sum(fragment.physical_rows for fragment in self.rewrite.fragments)

    @property
    def size(self) -> int:
        """Of the data, blob and index files that the table gained."""
        data = sum(with_retries(fragment_sizes, self.snapshot, self.rewrite.fragments))
        return self.merged_bytes + data + sum(swap.segment.size for swap in self.rewrite.swaps)


def rewrite_rows(job: Job, first: RewritePlan) -> Rewritten | NoWork:
    for attempt in range(1, _ROW_ATTEMPTS + 1):
        try:
            # Each try takes up the checkpoints of the last.
            return with_retries(_attempt, job, first, attempt == _ROW_ATTEMPTS)
        except StaleRowsError as error:
            job.redone.append(f"the rows: {error}")
            remove_void_workspaces(with_retries(first.snapshot.table.latest))
    raise _gave_up(job)


def _attempt(job: Job, first: RewritePlan, is_last: bool) -> Rewritten | NoWork:
    plan, merged = _plan_now(first), 0
    resumed = resume(plan, first.fragments) if isinstance(plan, RewritePlan) else None
    # Now, so that the keys need not index the same rows, and a failure comes early.
    if (
        isinstance(plan, RewritePlan)
        and not resumed
        and must_merge_first(plan.snapshot, plan.fragments)
    ):
        refuse_oversized_rows(job, plan)
        merged = merge_first(job, plan, plan.snapshot)
        plan = _plan_now(first)
    if isinstance(plan, NoWork):
        return plan
    run = _Rewriting(job, *resumed or start(plan), is_last)
    with removed_if_hopeless(job, run.workspace):
        new_fragments = run.shuffle()
        return Rewritten(run.commit(new_fragments), new_fragments.rounds, merged, plan.snapshot)


def _plan_now(first: RewritePlan) -> RewritePlan | NoWork:
    """For the latest version, since this may be a second attempt, or a second coordinator."""
    latest = first.snapshot.table.latest()
    is_same = latest.version == first.snapshot.version
    plan = first if is_same else plan_rewrite(latest, first.request)
    if isinstance(plan, RewritePlan) and plan.sort_order.unindexed:
        raise ConflictError("Somebody dropped the key's index. Nothing was committed.")
    return plan


def has_no_leftovers(snapshot: Snapshot) -> bool:
    left = Workspace.all_of(snapshot.table)
    return not metadata.superseded_segments(snapshot) and not any(w.is_void(snapshot) for w in left)


def remove_leftovers(job: Job, table: Table) -> Snapshot:
    """What is left to do after a commit, by this call or by one that died."""
    with job.phase("cleanup"):
        job.engine.commit(table.uri, metadata.remove_superseded_segments, table)
        latest = table.latest()
        remove_void_workspaces(latest)
    return latest


@dataclass(frozen=True)
class _Rewriting:
    """One attempt at the rows, and the attempts at the indices that go with it."""

    job: Job
    plan: RewritePlan
    workspace: Workspace
    is_last: bool
    deletions: DeletionReader = field(default_factory=DeletionReader)

    @cached_property
    def read_set(self) -> ReadSet:
        return read_set_of(self.plan)

    @property
    def table(self) -> Table:
        return self.workspace.table

    def shuffle(self) -> NewFragments:
        pinned = self.plan.snapshot
        with self._reading(pinned, StaleRowsError):
            self.deletions.read(pinned, self.plan.fragments)  # before a cleanup can remove them
            work = self.job, self.plan, self.workspace
            return copy_rows(*work) or shuffle_rows(*work)

    def commit(self, new_fragments: NewFragments) -> Rewrite:
        current, read_set = new_fragments, self.read_set
        for _ in range(_INDEX_ATTEMPTS):
            try:
                latest = self._latest()
                if reason := read_set.why_patch(latest, self.deletions):
                    self.job.redone.append(f"the columns: {reason}")
                    current, read_set = self._patch(new_fragments, latest)
                return self._remap_and_commit(current, read_set)
            except StaleColumnsError:
                self.job.engine.abandon_tasks()
            except StaleIndexError as error:
                self.job.engine.abandon_tasks()
                self.job.redone.append(f"the indices: {error}")
        raise _gave_up(self.job)

    def _patch(self, new_fragments: NewFragments, latest: Snapshot) -> tuple[NewFragments, ReadSet]:
        """Always from the first shuffle, so that patches do not pile up."""
        if not (columns := self.read_set.changed_columns(latest)):
            return new_fragments, self.read_set
        with self._reading(latest, StaleColumnsError):
            read_set = self.read_set.patched(latest, self.deletions)
            job, plan, workspace = self.job, self.plan, self.workspace
            return patch_columns(job, plan, workspace, new_fragments, latest, columns), read_set

    def _remap_and_commit(self, new_fragments: NewFragments, read_set: ReadSet) -> Rewrite:
        job, workspace = self.job, self.workspace
        merge_first(job, self.plan, self._latest())
        address_map = self._reserve(new_fragments)
        fragments = [
            replace(fragment, id=id_)
            for id_, fragment in enumerate(new_fragments.fragments, address_map.first_fragment)
        ]
        latest, budget = self._latest(), self.plan.request.memory_budget
        if reason := read_set.why_patch(latest, self.deletions):
            raise StaleColumnsError(reason)
        rewrite = Rewrite(
            self.table, read_set, address_map, fragments, [], self.is_last, new_fragments.blob_files
        )
        with self._reading(latest, StaleIndexError, rewrite.files):
            swaps = IndexRemapper(
                job,
                workspace,
                latest,
                read_set,
                address_map,
                fragments,
                new_fragments.built,
                budget,
            ).remap_all()
        rewrite = replace(rewrite, swaps=swaps)
        with job.phase("commit"), self._reading(None, StaleIndexError):
            job.engine.commit(self.table.uri, publish, rewrite, workspace.track)
        return rewrite

    def _latest(self) -> Snapshot:
        latest = self.table.latest()
        check_rows(self.read_set, latest, self.is_last)
        with self._reading(latest, StaleIndexError):
            if rows_returned(self.plan, latest, self.deletions):
                raise StaleRowsError(ROWS_RETURNED)
        return latest

    @contextmanager
    def _reading(
        self, snapshot: Snapshot | None, stale: type[ConflictError], files: Sequence[Location] = ()
    ) -> Iterator[None]:
        """If a step fails because others removed its inputs, say what they did instead."""
        try:
            yield
        except Exception as error:
            self.job.engine.abandon_tasks()
            if isinstance(error, RaylanceError):
                raise
            if reason := self.read_set.why_void(self.table.latest()):
                raise StaleRowsError(reason) from error
            if self.workspace.read_set() is None or missing(list(files)):
                raise StaleRowsError(FILES_GONE) from error
            if snapshot and not self.table.has_version(snapshot.version):
                raise stale(VERSION_GONE) from error
            raise

    def _reserve(self, new_fragments: NewFragments) -> RowAddressMap:
        """Late, because like any append it fails somebody's running `add_columns`."""
        table, plan, count = self.table, self.plan, len(new_fragments.fragments)
        checkpoint = self.workspace.checkpoint("reservation", new_fragments.new_addresses.files)
        commit = partial(self.job.engine.commit, table.uri)
        with self.job.phase("reserve"):
            first = checkpoint.load()
            if first is None or not metadata.is_reserved(table.latest(), first, first + count):
                first = commit(metadata.reserve_fragment_ids, table, count + 1)
                checkpoint.save(first)
            if plan.sort_order.parts:
                key = plan.sort_order.recorded(plan.snapshot) if plan.request.names_key else None
                runs = list(_runs(plan, first, new_fragments))
                commit(metadata.record_runs, table, runs, plan.fragments.max(), key)
        return RowAddressMap(new_fragments.new_addresses, first, first + count)


def _runs(plan: RewritePlan, first: int, new_fragments: NewFragments) -> Iterator[Run]:
    for bucket, slots in groupby(
        range(len(new_fragments.buckets)), new_fragments.buckets.__getitem__
    ):
        fragments = [new_fragments.fragments[slot] for slot in slots]
        yield plan.sort_order.run(first, first + len(fragments) - 1, bucket).marking(fragments)
        first += len(fragments)


def _gave_up(job: Job) -> ConflictError:
    return ConflictError(
        "Others kept changing the table, so nothing was committed. Redone were "
        f"{'; '.join(dict.fromkeys(job.redone))}. Run the same call again when it is quieter."
    )


def _signature(plan: RewritePlan) -> str:
    request = plan.request
    settings = [request.memory_budget, request.shuffle_budget, request.target_rows_per_fragment]
    scope = [request.where, request.fragments is None, request.pools_buckets]
    return digest(asdict(plan.sort_order.run(0, 0, "")), settings, scope)


def read_set_of(plan: RewritePlan) -> ReadSet:
    return ReadSet.of(plan.snapshot, plan.fragments, plan.sort_order.fields)


def start(plan: RewritePlan) -> tuple[RewritePlan, Workspace]:
    return plan, Workspace.create(read_set_of(plan), plan.snapshot.table, _signature(plan))


def resume(plan: RewritePlan, wanted: FrozenBitMap) -> tuple[RewritePlan, Workspace] | None:
    """An unfinished job with the same key and settings, at the version that it read.

    A recluster takes it up only if it has most rows of the `wanted` fragments.
    """
    latest, table, signature = plan.snapshot, plan.snapshot.table, _signature(plan)
    for workspace in Workspace.all_of(table):
        read_set = workspace.read_set() if workspace.name.startswith(signature) else None
        if not read_set or read_set.why_void(latest) or not table.has_version(read_set.version):
            continue
        pinned, request = table.at(read_set.version), plan.request
        if request.fragments is not None:  # upkeep may have chosen fewer then
            if not read_set.fragment_ids & latest.fragment_ids <= plan.fragments:
                continue
            request = replace(request, fragments=read_set.fragment_ids)
        elif 2 * latest.live_rows(wanted & read_set.fragment_ids) < latest.live_rows(wanted):
            continue
        if read_set.why_wasteful(latest) or not _is_of(read_set, pinned, plan):
            continue
        earlier = plan_rewrite(pinned, request)
        if isinstance(earlier, NoWork) or earlier.fragments != read_set.fragment_ids:
            continue
        if not rows_returned(earlier, latest):
            return earlier, workspace
    return None


def _is_of(read_set: ReadSet, pinned: Snapshot, plan: RewritePlan) -> bool:
    """The table may have been made anew in the same place."""
    ids, fields = read_set.fragment_ids & pinned.fragment_ids, plan.sort_order.fields
    return pinned.fields.keys() >= {*fields} and ReadSet.of(pinned, ids, fields) == read_set


def rows_returned(
    plan: RewritePlan, latest: Snapshot, reader: DeletionReader | None = None
) -> bool:
    reader = reader or DeletionReader()
    return reader.rows_returned(reader.read(plan.snapshot, plan.fragments), latest)


def restore_coverage(
    job: Job, done: Rewritten, latest: Snapshot, memory_budget: int
) -> Report | None:
    """Index the rows that lost their coverage to a compaction beside our commit.

    A commit cannot make a compaction of fragment 0 a conflict. If both swap the same segment, Lance
    silently skips the later swap.
    """
    rewrite, live = done.rewrite, latest.fragment_ids
    newer = live[live.rank(rewrite.read_set.fragment_ids.max()) :]
    scopes = {
        swap.segment.name: newer - coverage_of(segments)
        for swap in rewrite.swaps
        if (segments := latest.indices.get(swap.segment.name))
        and swap.replaced_coverage - rewrite.read_set.fragment_ids - live
    }
    return _merge(job, latest, scopes, memory_budget)


def remove_dead_entries(job: Job, latest: Snapshot, memory_budget: int) -> Report | None:
    """A rewrite leaves them in the segments that also cover other fragments."""
    names = latest.indices.keys() - refused_indices(latest).keys()
    scopes = {name: with_retries(with_dead_entries, latest, name)[0] for name in sorted(names)}
    return _merge(job, latest, scopes, memory_budget)


def _merge(
    job: Job, latest: Snapshot, scopes: dict[str, FrozenBitMap], memory_budget: int
) -> Report | None:
    if not (scopes := {name: scope for name, scope in scopes.items() if scope}):
        return None
    return merge_indices(job, with_retries(plan_scoped_merge, latest, scopes, memory_budget))
