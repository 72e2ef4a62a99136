"""The retraining job: a new model for a vector index, kept only if it finds no less."""

from dataclasses import dataclass, replace

from pyroaring import BitMap

from raylance.commit.new_index import publish_retrained
from raylance.errors import (
    ConflictError,
    RaylanceError,
    UnsupportedTableError,
    with_retries,
)
from raylance.indices.vector_files import known_files
from raylance.indices.vector_index import VectorIndex
from raylance.indices.vector_training import Training
from raylance.jobs.job import Job
from raylance.jobs.merge import merge_indices
from raylance.jobs.merge_plan import plan_merge
from raylance.jobs.staging import stage_segment
from raylance.jobs.train import index_rows, private_workspace, train_model, until_not_stale
from raylance.jobs.upkeep.drift import record_hint
from raylance.jobs.upkeep.drift_samples import Sample
from raylance.jobs.upkeep.recall import compare_recall
from raylance.table.opening import refuse_unknown_features
from raylance.table.segments import Segment
from raylance.table.snapshot import Table


@dataclass(frozen=True)
class Retrained:
    kept: bool
    recall_before: float
    recall_after: float
    """Of the top 10, when a query scans as many entries as before."""
    bytes_written: int
    """Of the new index, kept or not."""


def retrain(job: Job, table: Table, name: str, memory_budget: int) -> Retrained:
    outcome = until_not_stale(
        job, f"index {name}", lambda: _attempt(job, table, name, memory_budget)
    )
    with_retries(_settle, job, table, name)
    return outcome


def _attempt(job: Job, table: Table, name: str, memory_budget: int) -> Retrained:
    old = _with_tail_indexed(job, _find(table, name), memory_budget)
    training = _like(old, memory_budget)
    with private_workspace(job, old.snapshot) as workspace:
        model = train_model(job, training, workspace)
        _check_format(old.model, model)
        segment = index_rows(job, training, workspace, model, old.coverage)
        with job.phase("recall"):
            staged = job.engine.run(stage_segment, old.snapshot, segment, workspace.scratch)
            new = VectorIndex.find(staged, name)
            assert new is not None
            before, after = compare_recall(job.engine, old, new, memory_budget)
        if after >= before:
            with job.phase("commit"):
                built = replace(segment, built_at=old.snapshot.version)
                job.engine.commit(table.uri, publish_retrained, old.snapshot, built)
    return Retrained(after >= before, before, after, segment.size)


def _find(table: Table, name: str) -> VectorIndex:
    snapshot = table.latest()
    refuse_unknown_features(snapshot)
    if name in snapshot.indices and (index := VectorIndex.find(snapshot, name)):
        if index.has_earlier_format:
            raise _newer_format(name)
        return index
    raise ConflictError(f"Index {name} was dropped or replaced meanwhile, so it was not retrained.")


def _with_tail_indexed(job: Job, index: VectorIndex, memory_budget: int) -> VectorIndex:
    """Or the old model would not be judged on the rows that it suits least."""
    name = index.model.name
    if index.coverage == index.snapshot.fragment_ids:
        return index
    for outcome in merge_indices(job, plan_merge(index.snapshot, [name], memory_budget)).indices:
        if outcome.error:
            raise RaylanceError(f"Index {name} cannot take in the new rows: {outcome.error}")
    return _find(index.snapshot.table, name)


def _like(old: VectorIndex, memory_budget: int) -> Training:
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


def _settle(job: Job, table: Table, name: str) -> None:
    """Note the table as it is, so that the next call does not try the same again."""
    latest = table.latest()
    if name in latest.indices and (index := VectorIndex.find(latest, name)):
        usual = job.engine.run(Sample.usual_of, index, BitMap())
        hint = replace(index.hint, usual=usual, seen=[], settled=index.outline)
        job.engine.commit(table.uri, record_hint, table, name, hint)
