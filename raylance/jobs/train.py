"""The training job: give a vector column its first index."""

import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TypeVar

import numpy as np
from pyroaring import AbstractBitMap

from raylance.commit.changes import Baseline
from raylance.commit.new_index import publish_index, vector_index_on
from raylance.errors import (
    FILES_GONE,
    VERSION_GONE,
    CommitOutcomeUnknownError,
    ConflictError,
    InvalidInputError,
    RaylanceError,
    StaleIndexError,
    with_retries,
)
from raylance.indices.builders import Builder
from raylance.indices.options import IndexOptions
from raylance.indices.vector_counts import check_built_segment
from raylance.indices.vector_files import known_files
from raylance.indices.vector_training import Training
from raylance.jobs.job import Job
from raylance.jobs.sorting.key_metric import replaced_metric
from raylance.jobs.workspace import Workspace
from raylance.table.opening import refuse_unknown_features
from raylance.table.segments import Segment
from raylance.table.snapshot import Snapshot, Table
from raylance.table.vectors import VectorColumn

T = TypeVar("T")
_ATTEMPTS = 4


def check_trainable(snapshot: Snapshot, field_id: int, options: IndexOptions) -> IndexOptions:
    """The options with every default filled in, or an error that says why there can be no index."""
    refuse_unknown_features(snapshot)
    column = _column(snapshot, field_id)
    if options.metric is None and column.dtype != np.uint8:
        options = replace(options, metric=replaced_metric(snapshot))
    filled = options.for_column(column, snapshot.live_rows(snapshot.fragment_ids))
    if filled.name in snapshot.indices:
        raise InvalidInputError(
            f"The table has an index {filled.name!r} already. Give the new one another with name=."
        )
    return filled


def create_index(
    job: Job, table: Table, field_id: int, options: IndexOptions, memory_budget: int
) -> str:
    """The name of the column's index. If somebody else makes one first, theirs stands."""

    def attempt() -> str:
        snapshot = table.latest()
        if name := vector_index_on(snapshot, field_id):
            return name
        filled = check_trainable(snapshot, field_id, options)
        version = snapshot.dataset.data_storage_version
        training = Training(_column(snapshot, field_id), filled, memory_budget, version)
        training.sample_rows()  # refuses a budget that is too small, before anything is written
        with private_workspace(job, snapshot) as workspace:
            model = train_model(job, training, workspace)
            segment = index_rows(job, training, workspace, model, snapshot.fragment_ids)
            with job.phase("commit"):
                job.engine.commit(table.uri, publish_index, snapshot, segment)
        return segment.name

    return until_not_stale(job, "the new index", attempt)


def until_not_stale(job: Job, what: str, attempt: Callable[[], T]) -> T:
    for _ in range(_ATTEMPTS):
        try:
            return with_retries(attempt)
        except StaleIndexError as error:
            job.redone.append(f"{what}: {error}")
    raise ConflictError(
        f"Others kept changing the table, which spoilt {job.redone[-1]}. Run the same call again "
        "when it is quieter."
    )


@contextmanager
def private_workspace(job: Job, snapshot: Snapshot) -> Iterator[Workspace]:
    """Never shared, so that it can be removed as soon as no commit can be under way."""
    table = snapshot.table
    workspace = Workspace.create(Baseline.of(snapshot), table, f"train-{uuid.uuid4().hex}")
    try:
        yield workspace
    except CommitOutcomeUnknownError:
        raise
    except Exception as error:
        job.engine.abandon_tasks()
        is_void = workspace.baseline() is None
        workspace.remove(with_retries(table.latest))
        if not isinstance(error, RaylanceError):
            if not table.has_version(snapshot.version):
                raise StaleIndexError(VERSION_GONE) from error
            if is_void:  # another job has rewritten every fragment, and tidied up after us
                raise StaleIndexError(FILES_GONE) from error
        raise
    workspace.remove(with_retries(table.latest))


def train_model(job: Job, training: Training, workspace: Workspace) -> Segment:
    folder = workspace.table.root / "_indices" / str(uuid.uuid4())
    workspace.claim([folder])
    with job.phase("train"):
        return training.run(job.engine, folder)


def index_rows(
    job: Job, training: Training, workspace: Workspace, model: Segment, fragments: AbstractBitMap
) -> Segment:
    snapshot, budget = training.column.snapshot, training.memory_budget
    builder = Builder(job.engine, snapshot, lambda built: workspace.claim([built.folder]), budget)
    build = builder.at_once if known_files(model.folder).has_graphs else builder.whole
    with job.phase("encode"):
        segment = build(model, fragments).with_files_listed()
        check_built_segment(job.engine, snapshot, segment)
    return segment


def _column(snapshot: Snapshot, field_id: int) -> VectorColumn:
    if field_id not in snapshot.fields:
        raise ConflictError("The column was dropped or cast meanwhile, so it got no index.")
    if column := VectorColumn.of(snapshot, field_id):
        return column
    raise InvalidInputError(
        f"Column {snapshot.field_paths[field_id]} is {snapshot.fields[field_id].arrow.type}. A "
        "vector index needs one vector in each row, of float16, float32, float64 or uint8."
    )
