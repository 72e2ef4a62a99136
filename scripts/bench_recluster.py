"""What `recluster` saves a stock query, and what it costs beside stock Lance.

python scripts/bench_recluster.py --cache /tmp/bench --table mixture lancedb real
python scripts/bench_recluster.py --cache /tmp/bench --scale 1 10

`real` needs the `bench` extra. Times are medians, but for the cold start and for `--scale`.
"""

from functools import partial

import bench_tables
import lance
from benchlib import (
    PeakMemory,
    argument_parser,
    compact,
    copy_of,
    in_new_process,
    median_seconds,
    print_table,
    timed,
    warm_up,
)

import raylance
from raylance.cli import local_ray
from raylance.cli.sample_table import query_cost, sample_queries
from raylance.units import format_bytes

TABLES = {
    "mixture": bench_tables.mixture,
    "lancedb": bench_tables.lancedb_defaults,
    "real": bench_tables.real_embeddings,
}
FEWER_READS = {100: 7, 1_000: 40, 10_000: 20}
on_ray = partial(raylance.recluster, by=["v"], engine="ray")
on_threads = partial(raylance.recluster, by=["v"], engine="local")


def data_bytes(path):
    return sum(file.stat().st_size for file in path.glob("data/*"))


def stock_route(path):
    """Sort by nearest centroid, write anew, and index with the old model."""
    table, centroids = lance.dataset(path).to_table(), bench_tables.centroids(path)
    vectors = table["v"].combine_chunks().values.to_numpy().reshape(len(table), -1)
    scores = vectors @ centroids.T
    scores -= (centroids**2).sum(axis=1) / 2
    rows = table.take(scores.argmax(axis=1).argsort(kind="stable"))
    bench_tables.index_like(lance.write_dataset(rows, path.with_name("sorted.lance")), path)


def ray_seconds(path, one_round, many_rounds, repeat):
    """Also reclusters the two given copies, for their reads."""
    start, _ = timed(local_ray.start_ray)
    first, _ = timed(on_ray, one_round)
    in_rounds = partial(on_ray, shuffle_budget=data_bytes(path) // 16)
    rounds = in_rounds(many_rounds).shuffle_rounds
    return {
        "warm Ray": median_seconds(path, on_ray, repeat),
        f"warm Ray, {rounds} shuffle rounds": median_seconds(path, in_rounds, repeat),
        f"cold Ray, with {start:.1f} s to start it": start + first,
    }


def local_seconds(path, repeat):
    warm_up(on_threads)
    return median_seconds(path, on_threads, repeat)


def print_reads(path, one_round, many_rounds, query_count):
    queries = sample_queries(path, query_count)
    rows = []
    for k, target in FEWER_READS.items():
        old, new, rounds = (query_cost(p, queries, k) for p in (path, one_round, many_rounds))
        rows.append(
            [
                f"{k:,}",
                f"{old.reads:,.0f} -> {new.reads:,.0f}",
                f"{old.reads / new.reads:.1f}x ({target}x)",
                f"{rounds.reads:,.0f}, {rounds.reads / new.reads:.2f}x (1.5x)",
                f"{old.read_bytes / 1e6:.1f} -> {new.read_bytes / 1e6:.1f}",
                f"{old.seconds * 1000:.0f} -> {new.seconds * 1000:.0f}",
                old.found_the_same(new) and old.found_the_same(rounds),
            ]
        )
    header = ["k", "reads", "fewer (target)", "reads at 1/16 budget (at most)", "MB", "ms"]
    print_table("A stock query, as written -> reclustered", [*header, "same distances"], rows)


def print_checks(path, **copies):
    original = lance.dataset(path).to_table()
    rows = []
    for name, copy in copies.items():
        dataset = lance.dataset(copy)
        same = dataset.to_table().sort_by("id").equals(original)
        segments = len(dataset.describe_indices()[0].segments)
        rows.append([name.replace("_", " "), same, segments, len(dataset.get_fragments())])
    print_table("The table afterwards", ["", "same rows", "index segments", "fragments"], rows)


def compare(path, repeat, query_count):
    dataset = lance.dataset(path)
    print(f"\n# {path.name}: {dataset.count_rows():,} rows, {format_bytes(data_bytes(path))}")
    with copy_of(path) as one_round, copy_of(path) as many_rounds:
        seconds = in_new_process(ray_seconds, path, one_round, many_rounds, repeat)
        print_reads(path, one_round, many_rounds, query_count)
        print_checks(path, one_round=one_round, many_rounds=many_rounds)
    seconds["local engine"] = in_new_process(local_seconds, path, repeat)
    route = seconds["stock route"] = in_new_process(median_seconds, path, stock_route, repeat)
    unsorted = seconds["compact_files"] = in_new_process(median_seconds, path, compact, repeat)
    print_table(
        "Time (the targets are for a warm Ray)",
        ["", "seconds", "faster than the stock route (4x)", "of compact_files' time (at most 2x)"],
        [[name, s, f"{route / s:.1f}x", f"{s / unsorted:.2f}x"] for name, s in seconds.items()],
    )


def measure_size(path, budgets):
    local_ray.start_ray()
    warm_up(on_ray)
    with copy_of(path) as copy, PeakMemory() as memory:
        seconds, report = timed(on_ray, copy, **budgets)
    print(report, flush=True)
    return seconds, report, memory.peaks


def scale(base, multiples, budgets):
    paths = [bench_tables.longer_mixture(base, times) for times in multiples]
    seconds, reports, peaks = zip(
        *(in_new_process(measure_size, path, budgets) for path in paths), strict=True
    )
    rows = [
        ["data", *(format_bytes(data_bytes(path)) for path in paths)],
        ["shuffle rounds", *(report.shuffle_rounds for report in reports)],
        ["seconds", *seconds],
        ["time (at most 20x for 10x)", *(f"{s / seconds[0]:.1f}x" for s in seconds)],
    ]
    for name in sorted(set().union(*peaks)):
        rows.append([f"peak memory, {name}", *(format_bytes(p.get(name, 0)) for p in peaks)])
    header = [f"{report.rows_rewritten:,} rows" for report in reports]
    print_table(f"On a warm Ray, with {budgets}", ["", *header], rows)


def main():
    parser = argument_parser(__doc__)
    parser.add_argument("--table", nargs="+", choices=TABLES, default=["mixture"])
    parser.add_argument("--rows", type=int, help="instead of each table's usual number")
    parser.add_argument("--queries", type=int, default=20)
    scaling = parser.add_argument_group("scaling")
    scaling.add_argument("--scale", nargs="+", type=int, help="multiples of the mixture table")
    scaling.add_argument("--dimensions", type=int, default=256)
    scaling.add_argument("--memory-budget", default="1GiB")
    scaling.add_argument("--shuffle-budget", default="2GiB")
    args = parser.parse_args()
    cache = args.cache.resolve()
    if args.scale:
        budgets = {"memory_budget": args.memory_budget, "shuffle_budget": args.shuffle_budget}
        scale(bench_tables.mixture(cache, args.rows, args.dimensions), args.scale, budgets)
    else:
        for name in args.table:
            compare(TABLES[name](cache, args.rows), args.repeat, args.queries)


if __name__ == "__main__":
    main()
