"""Planning and committing on tables of very many fragments, which all name one small data file."""

import tempfile

import lance
import numpy as np
import pyarrow as pa

import raylance
from bench.harness import copy_of, print_table, sized, timed, warm_up

ROWS = 10


def build(path, count):
    data = pa.table({"id": np.arange(ROWS)})
    [fragment] = lance.write_dataset(data, path).get_fragments()
    append = lance.LanceOperation.Append([fragment.metadata] * (count - 1))
    lance.LanceDataset.commit(path, append, 1).create_scalar_index("id", "BTREE")


def measure(path):
    opening, _ = timed(lambda: lance.dataset(path).get_fragments())
    idle, _ = timed(raylance.optimize, path, target_rows_per_fragment=ROWS)
    times = {
        "opening, stock": opening,
        "`optimize`, nothing to do": idle,
        "`inspect`": timed(raylance.inspect, path)[0],
        "planning a compaction": timed(raylance.optimize, path, dry_run=True)[0],
        "planning a recluster": timed(raylance.recluster, path, "id", dry_run=True)[0],
    }
    with copy_of(path) as copy:
        seconds, report = timed(raylance.optimize, copy, engine="local")
    times["committing the compaction"] = sum(
        report.seconds[p] for p in ("reserve", "commit", "cleanup")
    )
    times["the whole compaction"] = seconds
    with copy_of(path) as copy:
        times["`compact_files`, stock"] = timed(lance.dataset(copy).optimize.compact_files)[0]
    return times


def add_arguments(parser):
    parser.add_argument("--fragments", type=int, nargs="+", default=sized([10_000, 100_000], [20]))


def run(args):
    warm_up(raylance.optimize)
    columns = []
    for count in args.fragments:
        with tempfile.TemporaryDirectory(dir=args.cache) as folder:
            build(f"{folder}/t.lance", count)
            columns.append(measure(f"{folder}/t.lance"))
    rows = [[name, *(times[name] for times in columns)] for name in columns[0]]
    print_table("Seconds, by fragments", ["", *(f"{count:,}" for count in args.fragments)], rows)
