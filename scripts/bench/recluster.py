"""What `recluster` saves a stock query, and what it costs beside stock Lance.

python scripts/bench recluster --cache /tmp/bench --table mixture lancedb real
python scripts/bench recluster --cache /tmp/bench --scale 1 10

`real` needs the `bench` extra. Times are medians, but for the cold start and for `--scale`.
"""

from functools import partial

import lance

import raylance
from bench import tables
from bench.harness import (
    PeakMemory,
    compact,
    copy_of,
    in_new_process,
    median_seconds,
    print_table,
    sized,
    start_ray,
    timed,
    warm_up,
)
from bench.tables import VECTOR_TABLES, data_bytes
from raylance.cli.sample_table import query_cost, sample_queries
from raylance.units import format_bytes

KS = (100, 1_000, 10_000)
on_ray = partial(raylance.recluster, by=["v"], engine="ray")
on_threads = partial(raylance.recluster, by=["v"], engine="local")


def stock_route(path):
    """Sort by nearest centroid, write anew, and index with the old centroids and codebook."""
    table = lance.dataset(path).to_table()
    rows = table.take(
        tables.nearest_centroids(table, tables.centroids(path)).argsort(kind="stable")
    )
    tables.index_like(lance.write_dataset(rows, path.with_name("sorted.lance")), path)


def ray_seconds(path, one_round, many_rounds, repeat):
    """Return the times on Ray. This also reclusters the two given copies, for their reads."""
    start, _ = timed(start_ray)
    first, _ = timed(on_ray, one_round)
    in_rounds = partial(on_ray, shuffle_budget=data_bytes(path) // sized(16, 2))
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
    for k in KS:
        old, new, rounds = (query_cost(p, queries, k) for p in (path, one_round, many_rounds))
        rows.append(
            [
                f"{k:,}",
                f"{old.reads:,.0f} -> {new.reads:,.0f}",
                f"{old.reads / new.reads:.1f}x",
                f"{rounds.reads:,.0f}, {rounds.reads / new.reads:.2f}x",
                f"{old.read_bytes / 1e6:.1f} -> {new.read_bytes / 1e6:.1f}",
                f"{old.seconds * 1000:.0f} -> {new.seconds * 1000:.0f}",
                old.found_the_same(new) and old.found_the_same(rounds),
            ]
        )
    header = ["k", "reads", "fewer", "reads at 1/16 budget", "MB", "ms"]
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
        "Time",
        ["", "seconds", "faster than the stock route", "of compact_files' time"],
        [[name, s, f"{route / s:.1f}x", f"{s / unsorted:.2f}x"] for name, s in seconds.items()],
    )


def measure_size(path, budgets):
    start_ray()
    warm_up(on_ray)
    with copy_of(path) as copy, PeakMemory() as memory:
        seconds, report = timed(on_ray, copy, **budgets)
    print(report, flush=True)
    return seconds, report, memory.peaks


def scale(base, multiples, budgets):
    paths = [tables.longer_mixture(base, times) for times in multiples]
    seconds, reports, peaks = zip(
        *(in_new_process(measure_size, path, budgets) for path in paths), strict=True
    )
    rows = [
        ["data", *(format_bytes(data_bytes(path)) for path in paths)],
        ["shuffle rounds", *(report.shuffle_rounds for report in reports)],
        ["seconds", *seconds],
        ["time", *(f"{s / seconds[0]:.1f}x" for s in seconds)],
    ]
    for name in sorted(set().union(*peaks)):
        rows.append([f"peak memory, {name}", *(format_bytes(p.get(name, 0)) for p in peaks)])
    header = [f"{report.rows_rewritten:,} rows" for report in reports]
    print_table(f"On a warm Ray, with {budgets}", ["", *header], rows)


def add_arguments(parser):
    parser.add_argument("--table", nargs="+", choices=VECTOR_TABLES, default=["mixture"])
    parser.add_argument("--rows", type=int, help="instead of each table's usual number")
    parser.add_argument("--queries", type=int, default=sized(20, 1))
    scaling = parser.add_argument_group("scaling")
    scaling.add_argument("--scale", nargs="+", type=int, help="multiples of the mixture table")
    scaling.add_argument("--dimensions", type=int, default=256)
    scaling.add_argument("--memory-budget", default="1GiB")
    scaling.add_argument("--shuffle-budget", default="2GiB")


def run(args):
    if args.scale:
        budgets = {"memory_budget": args.memory_budget, "shuffle_budget": args.shuffle_budget}
        scale(tables.mixture(args.cache, args.rows, args.dimensions), args.scale, budgets)
    else:
        for name in args.table:
            compare(VECTOR_TABLES[name](args.cache, args.rows), args.repeat, args.queries)
