"""`optimize` beside stock upkeep: on a growing table, compacting, and with nothing to do."""

import itertools
import sys
import tempfile
from pathlib import Path

import bench_tables
import lance
import numpy as np
import pyarrow as pa
from benchlib import argument_parser, copy_of, median_seconds, print_table, timed, warm_up

import raylance
from raylance.cli.sample_table import mixture, query_cost, sample_queries

KS = (1000, 10_000)


def ours(path):
    return raylance.optimize(path, engine="local")


def stock(path):
    lance.dataset(path).optimize.compact_files()
    lance.dataset(path).optimize.optimize_indices()


def data_files(path):
    return {file.name: file.stat().st_size for file in Path(path, "data").iterdir()}


def grow(base, upkeep, appends, look):
    """Seconds, bytes rewritten for each appended, and what `look` gives after each step."""
    rows = lance.dataset(base).count_rows()
    batches = itertools.islice(mixture(rows * (100 + appends) // 100, 256, rows // 100), 100, None)
    seconds, appended, rewritten, seen = 0, 0, 0, []
    with copy_of(base) as path:
        raylance.recluster(path, "v", engine="local")
        for step, batch in enumerate(batches, 1):
            old = data_files(path)
            lance.dataset(path).insert(batch)
            appended += sum((before := data_files(path)).values()) - sum(old.values())
            seconds += timed(upkeep, path)[0]
            rewritten += sum(data_files(path).values()) - sum(before.values())
            lance.dataset(path).cleanup_old_versions(retain_versions=1)
            seen.append(look(path, step))
    return seconds, rewritten / appended, seen


def growth(base, appends, queries, fresh_every):
    """Each step is held against the better of the two nearest full reclusters."""
    queries, fresh = sample_queries(base, queries), {}

    def reads(path, step=None):
        return np.array([query_cost(path, queries, k).reads for k in KS])

    def look(path, step):
        if step == 1 or step % fresh_every == 0 or step == appends:
            with copy_of(path) as copy:
                raylance.recluster(copy, "v", engine="local")
                fresh[step] = reads(copy)
        return reads(path)

    def best_fresh(step):
        return np.minimum(
            fresh[max(s for s in fresh if s <= step)], fresh[min(s for s in fresh if s >= step)]
        )

    rows = []
    for name, upkeep, looking in [
        ("optimize", ours, look),
        ("stock", stock, lambda path, step: reads(path) if step in fresh else None),
    ]:
        seconds, amplified, seen = grow(base, upkeep, appends, looking)
        ratios = [r / best_fresh(step) for step, r in enumerate(seen, 1) if r is not None]
        cells = [
            f"{m:.1f}x, {w:.1f}x"
            for m, w in zip(np.mean(ratios, 0), np.max(ratios, 0), strict=True)
        ]
        rows.append(
            [name, seconds, f"{amplified:.2f}x", *cells, " / ".join(f"{r:,.0f}" for r in seen[-1])]
        )
        print(*rows[-1], np.round(ratios, 1).T.tolist(), file=sys.stderr, flush=True)
    header = [
        "Upkeep",
        "Seconds",
        "Rewritten",
        *(f"k={k:,}: mean, worst" for k in KS),
        "Last reads",
    ]
    print_table(f"{appends} appends of 1%; a full recluster then: {fresh[appends]}", header, rows)


def compact(**options):
    return lambda path: lance.dataset(path).optimize.compact_files(**options)


def compaction(folder, repeat):
    contenders = {
        "optimize": ours,
        "stock": compact(),
        "stock, binary copy": compact(compaction_mode="try_binary_copy"),
        "and deferred remap": compact(compaction_mode="try_binary_copy", defer_index_remap=True),
    }
    rows = []
    for name, path in {
        "mixture": bench_tables.mixture(folder),
        "year of days": bench_tables.year_of_days(folder),
        "events": bench_tables.events(folder),
        "LanceDB defaults": bench_tables.lancedb_defaults(folder),
    }.items():
        for deleted in ("", "id % 7 = 0"):
            with copy_of(path) as copy:
                if deleted:
                    lance.dataset(copy).delete(deleted)
                times = [median_seconds(copy, run, repeat) for run in contenders.values()]
            rows.append([name, "14%" if deleted else "none", *times, f"{times[1] / times[0]:.1f}x"])
            print(*rows[-1], file=sys.stderr, flush=True)
    print_table("Compaction, in seconds", ["Table", "Deleted", *contenders, "Gain"], rows)


def idle(fragments):
    with tempfile.TemporaryDirectory() as path:
        data = pa.table({"id": np.arange(10 * fragments)})
        lance.write_dataset(data, path, max_rows_per_file=10).create_scalar_index("id", "BTREE")
        for file in Path(path, "data").iterdir():  # so that any read of a row fails
            file.write_bytes(b"")
        seconds, report = timed(raylance.optimize, path, engine="ray", target_rows_per_fragment=10)
    facts = [[fragments, len(report.actions), seconds, "ray" in sys.modules]]
    print_table("Nothing to do", ["Fragments", "Actions", "Seconds", "Ray loaded"], facts)


if __name__ == "__main__":
    parser = argument_parser(__doc__)
    parser.add_argument("part", choices=["growth", "compaction", "idle"])
    parser.add_argument("--appends", type=int, default=100)
    parser.add_argument("--queries", type=int, default=10)
    parser.add_argument("--fresh-every", type=int, default=10)
    args = parser.parse_args()
    if args.part == "idle":
        idle(10_000)
    elif args.part == "growth":
        growth(bench_tables.mixture(args.cache), args.appends, args.queries, args.fresh_every)
    else:
        warm_up(ours)
        compaction(args.cache, args.repeat)
