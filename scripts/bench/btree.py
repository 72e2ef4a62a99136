"""Merge BTREE segments beside stock Lance, and query both results.

Each table has 10 million rows in 26 fragments, with a segment for each fragment.
"""

import statistics

import lance
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

import raylance
from bench import harness
from bench.harness import sized, start_ray

SEGMENTS = 26
TABLES = ["int-uniform", "int-skewed", "string-uniform", "string-skewed"]
QUERIES = 40


def build(path, name, rows):
    """Keys are below 2**40; skewed ones follow Zipf's law, and one has 18% of the rows."""
    rng = np.random.default_rng(0)
    if name.endswith("uniform"):
        keys = pa.array(rng.integers(0, 1 << 40, rows))
    else:
        keys = pa.array(rng.zipf(1.2, rows) % 1_000_000 * 2654435761 % (1 << 40))
    if name.startswith("string"):
        keys = pc.binary_join_element_wise("user-", pc.utf8_lpad(keys.cast("string"), 13, "0"), "")
    size = -(-rows // sized(SEGMENTS, 3))
    dataset = lance.write_dataset(pa.table({"key": keys}), path, max_rows_per_file=size)
    segments = [
        dataset.create_index_uncommitted("key", "BTREE", name="key_idx", fragment_ids=[id_])
        for id_ in dataset.fragment_ids()
    ]
    dataset.commit_existing_index_segments("key_idx", "key", segments)


def stock(path):
    lance.dataset(path).optimize.optimize_indices(num_indices_to_merge=SEGMENTS)


def ours(engine):
    def merge(path):
        report = raylance.merge_indices(path, engine=engine)
        if not report.ok:
            raise RuntimeError(str(report))

    return merge


def merge_row(path, engines, repeat):
    """Contenders take turns, so that a slow moment of the machine falls on all of them."""
    actions = [stock, *map(ours, engines)]
    rounds = [[harness.median_seconds(path, a, 1) for a in actions] for _ in range(repeat + 1)]
    theirs, *others = np.median(rounds[1:], axis=0)  # the first round warms the engines
    return [path.name, theirs, *(f"{time:.2f} ({theirs / time:.2f}x)" for time in others)]


def query_rows(path):
    dataset, rng = lance.dataset(path), np.random.default_rng(1)
    distinct = pc.unique(dataset.head(200_000)["key"]).sort().to_pylist()
    starts = rng.integers(len(distinct) - 100, size=sized(QUERIES, 2))
    kinds = {
        "equality": [f"key = {distinct[at]!r}" for at in starts],
        "range": [f"key BETWEEN {distinct[at]!r} AND {distinct[at + 99]!r}" for at in starts],
    }
    with harness.copy_of(path) as by_lance, harness.copy_of(path) as by_us:
        stock(by_lance)
        ours("local")(by_us)
        for kind, filters in kinds.items():
            pairs = [time_query([by_lance, by_us], where, n % 2) for n, where in enumerate(filters)]
            (stock_cold, stock_warm), (our_cold, our_warm) = 1000 * np.median(pairs, axis=0)
            yield [path.name, kind, stock_cold, our_cold, stock_warm, our_warm]


def time_query(paths, where, backwards):
    """For each table, the seconds on a newly opened dataset, and then with the pages cached."""
    seconds, counts = {}, set()
    for path in reversed(paths) if backwards else paths:
        dataset = lance.dataset(path)
        runs = [harness.timed(dataset.count_rows, where) for _ in range(4)]
        seconds[path] = runs[0][0], statistics.median(time for time, _ in runs[1:])
        counts.update(count for _, count in runs)
    if len(counts) > 1:
        raise RuntimeError(f"The two indices disagree on {where}.")
    return [seconds[path] for path in paths]


def add_arguments(parser):
    parser.add_argument("part", choices=["merge", "queries"])
    parser.add_argument("--rows", type=int, default=sized(10_000_000, 3_000))
    parser.add_argument("--engines", nargs="+", default=["local", "ray"])
    parser.add_argument("--tables", nargs="+", default=TABLES, choices=TABLES)


def run(args):
    paths = [
        harness.cached(args.cache / str(args.rows) / n, lambda p, n=n: build(p, n, args.rows))
        for n in args.tables
    ]
    if args.part == "merge":
        if "ray" in args.engines:
            start_ray()
        rows = [merge_row(path, args.engines, args.repeat) for path in paths]
        harness.print_table("Merge, seconds", ["keys", "stock", *args.engines], rows)
    else:
        header = ["keys", "query", "Lance's, cold", "ours, cold", "Lance's, warm", "ours, warm"]
        rows = [row for path in paths for row in query_rows(path)]
        harness.print_table("Stock queries on the merged index, milliseconds", header, rows)
