"""What a shuffle has to move: its rows' exact weights, and the sizes that follow from them."""

from dataclasses import dataclass

import numpy as np

from raylance.engine import Engine
from raylance.jobs.job import Job
from raylance.jobs.plan import Plan
from raylance.jobs.rows.cargo import Cargo
from raylance.jobs.rows.layout import Sizes, cargo_of
from raylance.jobs.rows.scale import Scale, survey
from raylance.jobs.rows.shuffle_tasks import Shuffle, Write
from raylance.jobs.rows.sizing import check_budgets
from raylance.jobs.rows.weighing import Weights, refuse_overflow, weigh
from raylance.jobs.sorting.keys import row_space, sort_keys
from raylance.jobs.workspace import Workspace
from raylance.kernels.arrays import U64, Array
from raylance.table.row_array import RowArray, RowSpace


@dataclass(frozen=True)
class Load:
    plan: Plan
    workspace: Workspace
    cargo: Cargo
    weights: Weights
    sizes: Sizes

    def shuffle(self, ranks: RowArray, row_bits: int, write: Write) -> Shuffle:
        budget, heaviest = self.plan.request.memory_budget, self.weights.heaviest
        return Shuffle(
            snapshot=self.plan.snapshot,
            cargo=self.cargo,
            ranks=ranks,
            row_bits=row_bits,
            write=write,
            workspace=self.workspace,
            block_bytes=self.sizes.block,
            heaviest_row=heaviest,
            task_memory=self.sizes.task_memory(heaviest, budget),
            memory_budget=budget,
        )

    def keys_by_bytes(
        self, engine: Engine, ranks: RowArray, row_bits: int, is_plain_sort: bool = False
    ) -> U64:
        """One sorted key for each `weights.step` carried bytes. A cut may fall at any of them."""
        if self.sizes.carried <= self.sizes.key_range:
            return np.empty(0, np.uint64)
        numbers = np.frombuffer((self.workspace.scratch / self.weights.sample).read(), np.int64)
        pieces = ranks.space.pieces
        parts = np.split(numbers, numbers.searchsorted([rows.start for rows in pieces[1:]]))
        calls = (
            (ranks, rows, part, row_bits, is_plain_sort)
            for rows, part in zip(pieces, parts, strict=True)
        )
        return np.sort(np.concatenate(list(engine.map(_keys_of, calls))))


def _keys_of(ranks: RowArray, rows: range, numbers: Array, bits: int, is_plain_sort: bool) -> U64:
    found = ranks.read(rows)[numbers - rows.start]
    # In a plain sort an even cell has several values, so one task must sort it.
    return sort_keys(found, numbers * (found % 2 == 1) if is_plain_sort else numbers, bits)


def weigh_load(
    job: Job, plan: Plan, workspace: Workspace, cargo: Cargo, space: RowSpace | None = None
) -> Load:
    """Refuses a row that does not fit. `space` numbers the rows, if not as the plan does."""
    engine, scratch = job.engine, workspace.scratch
    cluster = engine.cpus, engine.default_shuffle_budget
    guess, scale = Sizes.estimate(plan, cargo, *cluster), _scale(plan, cargo)
    lots = scale.lots(space or row_space(plan), engine.cpus)
    checkpoint = workspace.checkpoint(
        "weights", plan.snapshot.version, cargo.columns, cargo.fetched
    )
    with job.phase("weigh"):
        saved = checkpoint.get(
            lambda: weigh(engine, scale, lots, scratch, guess.block, guess.sample_step).to_json(
                scratch
            )
        )
    weights = Weights.from_json(saved)
    check_budgets(weights.heaviest, _budgets(plan))
    sizes = Sizes.of(plan, weights.total, weights.carried, *cluster)
    return Load(plan, workspace, cargo, weights, sizes)


def refuse_heavy_rows(job: Job, plan: Plan) -> None:
    """Refuse what `weigh_load` would: a row that does not fit, or a dictionary that overflows.

    For a job that changes something before its shuffle. This writes nothing.
    """
    scale = _scale(plan, cargo_of(plan))
    calls = ((scale, lot) for lot in scale.lots(row_space(plan), job.engine.cpus))
    with job.phase("weigh"):
        weights, unions = zip(*job.engine.map(survey, calls, memory=scale.memory), strict=True)
    refuse_overflow(unions)
    check_budgets(max(weights), _budgets(plan))


def _scale(plan: Plan, cargo: Cargo) -> Scale:
    return Scale(plan.snapshot, cargo, plan.request.memory_budget)


def _budgets(plan: Plan) -> dict[str, int | None]:
    request = plan.request
    return {"memory_budget": request.memory_budget, "shuffle_budget": request.shuffle_budget}
