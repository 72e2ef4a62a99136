"""What to run next."""

import shlex
from collections.abc import Iterator, Sequence

from raylance.health.findings import Advice, IndexHealth
from raylance.health.prediction import Cost, TopK
from raylance.indices.refusals import upgradable_indices
from raylance.jobs.carry import carried_bytes
from raylance.jobs.rows.sizing import stored_bytes
from raylance.jobs.upkeep.planner import Settings, plan_upkeep
from raylance.table.record import RecordedKey
from raylance.table.snapshot import Snapshot

_LEAST_GAIN, _LEAST_SAVED = 2, 50
_BYTES_LIKE_A_READ = 256 << 10


def next_steps(
    snapshot: Snapshot, indices: Sequence[IndexHealth], key: RecordedKey
) -> tuple[Advice, ...]:
    every = snapshot.fragment_ids
    rewrite = stored_bytes(snapshot, every) + carried_bytes(snapshot, every)
    agenda = plan_upkeep(snapshot, Settings())
    optimize = _command(snapshot, "optimize")
    return (
        *_reclustering(snapshot, indices, key, rewrite),
        *(Advice(optimize, f"{a.kind}: {a.reason}", a.bytes) for a in agenda.actions),
        *_retraining(snapshot, indices, key, rewrite),
        *(
            Advice(f"{optimize} --upgrade-indices", agenda.refused[index.name], index.bytes)
            for index in indices
            if index.name in upgradable_indices(snapshot, agenda.refused)
        ),
    )


def _reclustering(
    snapshot: Snapshot, indices: Sequence[IndexHealth], key: RecordedKey, rewrite: int
) -> Iterator[Advice]:
    """For each vector column that the key lacks, and whose queries would gain enough."""
    for index in indices:
        column = index.columns[0]
        tops = index.partitions.top_k if index.partitions and column not in key.by else ()
        worthwhile = [top for top in tops if _effort(top.now) - _effort(top.after) >= _LEAST_SAVED]
        best = max(worthwhile, key=_gain, default=None)
        if best and _gain(best) >= _LEAST_GAIN:
            gain = f"a top-{best.k:,} query on {column} would go from {best.now} to {best.after}"
            options = [f"--by={path}" for path in (*key.by, column)]
            options += [f"--bucket-by={key.bucket_by}"] if key.bucket_by else []
            options += ["--within=insertion"] if key.within == "insertion" else []
            command = _command(snapshot, "recluster", *options, "--dry-run")
            yield Advice(command, f"{gain}; the dry run shows what would get dearer", rewrite)


def _effort(cost: Cost) -> float:
    """In reads. Narrow rows are fetched in few requests, but those span the whole table."""
    return cost.reads + cost.bytes / _BYTES_LIKE_A_READ


def _gain(top: TopK) -> float:
    return _effort(top.now) / max(_effort(top.after), 1)


def _retraining(
    snapshot: Snapshot, indices: Sequence[IndexHealth], key: RecordedKey, rewrite: int
) -> Iterator[Advice]:
    for index in indices:
        if index.drift:
            reason = f"{index.name} shows signs of drift, and training it anew may help"
            written = rewrite if index.columns[0] in key.by else index.bytes
            yield Advice(_command(snapshot, "optimize", "--retrain"), reason, written)


def _command(snapshot: Snapshot, verb: str, *options: str) -> str:
    return shlex.join(["raylance", verb, snapshot.table.uri, *options])
