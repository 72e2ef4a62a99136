"""The training jobs: a column's first vector index, or a retrained one after drift."""

import uuid
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from pyroaring import AbstractBitMap, BitMap

from raylance.commit.conflicts import ReadSet, vector_index_on
from raylance.commit.create_index import publish_index, publish_retrained
from raylance.commit.metadata import set_index_property
from raylance.commit.staging import stage_segment
from raylance.errors import (
    CommitOutcomeUnknownError,
    ConflictError,
    InvalidInputError,
    RaylanceError,
    StaleIndexError,
    UnsupportedTableError,
)
from raylance.indices.ivf.codec import check_built_segment
from raylance.indices.ivf.files import known_files
from raylance.indices.ivf.index import VectorIndex
from raylance.indices.ivf.options import IndexOptions
from raylance.indices.ivf.training import Training
from raylance.indices.lance_builder import SegmentBuilder
from raylance.jobs.attempts import stale_if_cleaned_up, until_not_stale
from raylance.jobs.checkpoints import Workspace
from raylance.jobs.merge_indices.planner import plan_merge
from raylance.jobs.merge_indices.runner import merge_indices
from raylance.jobs.sort_order.spec import stored_sort_order
from raylance.jobs.train.drift import measure_initial_fit
from raylance.jobs.train.recall import compare_recall
from raylance.runtime.engine import Job
from raylance.runtime.retry import with_retries
from raylance.table import properties
from raylance.table.resolve import refuse_unknown_features
from raylance.table.segments import Segment
from raylance.table.snapshot import Snapshot, Table
from raylance.table.vectors import VectorColumn


@dataclass(frozen=True)
class Retrained:
    kept: bool
    recall_before: float
    recall_after: float
    """Recall of the top 10, when a query scans as many entries as before."""
    bytes_written: int
    """The size of the new index, whether or not it was kept."""


def check_trainable(snapshot: Snapshot, field_id: int, options: IndexOptions) -> IndexOptions:
    """Return the options with every default filled in, or raise if there can be no such index."""
    refuse_unknown_features(snapshot)
    column = vector_column(snapshot, field_id)
    if options.metric is None and column.dtype != np.uint8:
        options = replace(options, metric=_replaced_metric(snapshot))
    filled = options.for_column(column, snapshot.live_rows(snapshot.fragment_ids))
    if filled.name in snapshot.indices:
        raise InvalidInputError(
            f"The table has an index {filled.name!r} already. Give the new one another with name=."
        )
    return filled


def create_index(
    job: Job, table: Table, field_id: int, options: IndexOptions, memory_budget: int
) -> str:
    """Build a vector index and return its name. If somebody else makes one first, theirs stands."""

    def attempt(_: bool) -> str:
        snapshot = table.latest()
        if name := vector_index_on(snapshot, field_id):
            return name
        filled = check_trainable(snapshot, field_id, options)
        version = snapshot.dataset.data_storage_version
        training = Training(vector_column(snapshot, field_id), filled, memory_budget, version)
        training.sample_rows()  # refuses a budget that is too small, before anything is written
        with private_workspace(job, snapshot) as workspace:
            model = train_model(job, training, workspace)
            segment = index_rows(job, training, workspace, model, snapshot.fragment_ids)
            with job.phase("commit"):
                job.engine.commit(table.uri, publish_index, snapshot, segment)
        return segment.name

    return until_not_stale(job, attempt, {StaleIndexError: "the new index"})


def retrain(
    job: Job, table: Table, name: str, memory_budget: int, keeps_any: bool = False
) -> Retrained:
    """Train a vector index again. Keep the new one if its recall is no lower, or `keeps_any`."""
    attempt = partial(_retrain, job, table, name, memory_budget, keeps_any)
    outcome = until_not_stale(job, lambda _: attempt(), {StaleIndexError: f"index {name}"})
    with_retries(note_retrain, job, table, name)
    return outcome


@contextmanager
def private_workspace(job: Job, snapshot: Snapshot) -> Iterator[Workspace]:
    """Make a workspace for one attempt, and remove it unless a commit may still be under way."""
    table = snapshot.table
    workspace = Workspace.create(ReadSet.of(snapshot), table, f"train-{uuid.uuid4().hex}")
    try:
        with stale_if_cleaned_up(StaleIndexError, workspace, snapshot):
            yield workspace
    except CommitOutcomeUnknownError:
        raise
    except Exception:
        job.engine.abandon_tasks()
        workspace.remove(with_retries(table.latest))
        raise
    workspace.remove(with_retries(table.latest))


def train_model(job: Job, training: Training, workspace: Workspace) -> Segment:
    folder = workspace.table.root / "_indices" / str(uuid.uuid4())
    workspace.track([folder])
    with job.phase("train"):
        return training.run(job.engine, folder)


def index_rows(
    job: Job, training: Training, workspace: Workspace, model: Segment, fragments: AbstractBitMap
) -> Segment:
    snapshot, budget = training.column.snapshot, training.memory_budget
    builder = SegmentBuilder(
        job.engine, snapshot, lambda built: workspace.track([built.folder]), budget
    )
    build = builder.at_once if known_files(model.folder).has_graphs else builder.whole
    with job.phase("encode"):
        segment = build(model, fragments).with_files_listed()
        check_built_segment(job.engine, snapshot, segment)
    return segment


def vector_column(snapshot: Snapshot, field_id: int) -> VectorColumn:
    if field_id not in snapshot.fields:
        raise ConflictError("The column was dropped or cast meanwhile, so it got no index.")
    if column := VectorColumn.of(snapshot, field_id):
        return column
    raise InvalidInputError(
        f"Column {snapshot.field_paths[field_id]} is {snapshot.fields[field_id].arrow.type}. A "
        "vector index needs one vector in each row, of float16, float32, float64 or uint8."
    )


def _retrain(job: Job, table: Table, name: str, memory_budget: int, keeps_any: bool) -> Retrained:
    old = _with_all_rows_indexed(job, _find_index(table, name), memory_budget)
    training = _training_like(old, memory_budget)
    with private_workspace(job, old.snapshot) as workspace:
        model = train_model(job, training, workspace)
        _check_format(old.reference, model)
        segment = index_rows(job, training, workspace, model, old.coverage)
        with job.phase("recall"):
            staged = job.engine.run(stage_segment, old.snapshot, segment, workspace.scratch)
            new = VectorIndex.find(staged, name)
            assert new is not None
            before, after = compare_recall(job.engine, old, new, memory_budget)
        if is_kept := keeps_any or after >= before:
            with job.phase("commit"):
                built = replace(segment, built_at=old.snapshot.version)
                job.engine.commit(table.uri, publish_retrained, old.snapshot, built)
    return Retrained(is_kept, before, after, segment.size)


def _find_index(table: Table, name: str) -> VectorIndex:
    snapshot = table.latest()
    refuse_unknown_features(snapshot)
    if name in snapshot.indices and (index := VectorIndex.find(snapshot, name)):
        if index.has_earlier_format:
            raise _newer_format(name)
        return index
    raise ConflictError(f"Index {name} was dropped or replaced meanwhile, so it was not retrained.")


def _with_all_rows_indexed(job: Job, index: VectorIndex, memory_budget: int) -> VectorIndex:
    """Index new rows with the old IVF model first, so that the recall comparison includes them."""
    name = index.reference.name
    if index.coverage == index.snapshot.fragment_ids:
        return index
    for outcome in merge_indices(job, plan_merge(index.snapshot, [name], memory_budget)).indices:
        if outcome.error:
            raise RaylanceError(f"New rows cannot be added to index {name}: {outcome.error}")
    return _find_index(index.snapshot.table, name)


def _training_like(old: VectorIndex, memory_budget: int) -> Training:
    options = replace(old.options, num_partitions=min(old.partitions_due, old.rows))
    filled = options.for_column(old.column, old.rows)
    filled = replace(filled, target_partition_size=options.target_partition_size)
    return Training(old.column, filled, memory_budget, old.files.file_version)


def _check_format(old: Segment, new: Segment) -> None:
    forms = [(s.version, sorted(known_files(s.folder).schema.names)) for s in (old, new)]
    if forms[0] != forms[1]:
        raise _newer_format(old.name)


def _newer_format(name: str) -> UnsupportedTableError:
    return UnsupportedTableError(
        f"Retrained, index {name} would have a newer format, which older clients drop. If you "
        "have none, build the index again with replace=True."
    )


def note_retrain(job: Job, table: Table, name: str) -> None:
    """Store the index's present fit and sizes, so that the next call does not retrain it again."""
    latest = table.latest()
    if name in latest.indices and (index := VectorIndex.find(latest, name)):
        fit = job.engine.run(measure_initial_fit, index, BitMap())
        value = replace(
            index.stored, initial_fit=fit, drift_signs=[], rows_at_retrain=index.rows_by_group
        )
        job.engine.commit(table.uri, set_index_property, table, name, value)


def _replaced_metric(snapshot: Snapshot) -> str | None:
    """Return the metric of the stored sort order's index, as the default for a column of floats.

    If that index is gone, it is sought in earlier versions.
    """
    saved, table = properties.sort_order(snapshot), snapshot.table
    if saved is None:
        return None
    if metric := _metric(snapshot):
        return metric

    def lacks_index(version: int) -> bool:
        if not table.has_version(version):  # a cleanup has removed it
            return False
        earlier = table.at(version)
        return properties.sort_order(earlier) == saved and not _metric(earlier)

    last = bisect_left(range(1, snapshot.version), True, key=lacks_index)
    is_known = (
        last > 0 and table.has_version(last) and properties.sort_order(table.at(last)) == saved
    )
    return _metric(table.at(last)) if is_known else None


def _metric(snapshot: Snapshot) -> str | None:
    with suppress(InvalidInputError, UnsupportedTableError):  # the key's columns have changed
        if key := stored_sort_order(snapshot):
            return next((v.metric for v in key.vectors if v.index and v.metric != "hamming"), None)
    return None
