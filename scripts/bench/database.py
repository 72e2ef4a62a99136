"""One pass of `maintain` over a database, beside LanceDB's `table.optimize()` on each table.

Each table has a vector, a full-text and two scalar indices. Since the last pass, a quarter of them
had an append, an upsert and a delete. Every pass runs in a new process, as from cron, and its time
leaves out the imports.
"""

import contextlib
import os
import shutil
import statistics
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import lance
import lancedb
import numpy as np
import pyarrow as pa
import s3_server
from lancedb.index import FTS, Bitmap, BTree, IvfPq

import raylance
from bench import harness
from bench.harness import sized
from raylance.storage.location import Location, in_parallel
from raylance.units import parse_duration

CHANGED_EVERY = 4
STOCK_THREADS = 32


def add_arguments(parser):
    parser.add_argument("parts", nargs="+", choices=PARTS, help="; ".join(
        f"{name}: {part.__doc__}" for name, part in PARTS.items()
    ))  # fmt: skip
    parser.add_argument("--tables", type=int, default=sized(200, 2))
    parser.add_argument("--rows", type=int, default=sized(4000, 300), help="in each table")
    parser.add_argument("--dimensions", type=int, default=sized(128, 16))
    parser.add_argument("--retention", default="7d", help="by default, that of table.optimize()")
    parser.add_argument("--delay-ms", type=float, default=20, help="added to each S3 request")


def run(args):
    name = f"database-{args.rows}-{args.dimensions}"
    idle = harness.cached(args.cache / f"{name}.lance", partial(write_table, args))
    changed = harness.cached_copy(idle, args.cache / f"{name}-changed.lance", partial(change, args))
    for part in args.parts:
        with tempfile.TemporaryDirectory(dir=args.cache) as folder:
            PARTS[part](args, Database(Location(folder), idle, changed))


def local(args, database):
    """on a local disk"""
    compare(args, database, "A local disk", {})


def s3(args, database):
    """on Ceph"""
    if harness.is_tiny:
        return harness.say_left_out("Ceph")
    with contextlib.ExitStack() as stack:
        endpoint = stack.enter_context(s3_server.running())
        options = tuple(s3_server.storage_options(endpoint).items())
        database.root = Location(f"{s3_server.new_bucket(endpoint)}/db", options)
        slow = stack.enter_context(s3_server.delayed(endpoint, args.delay_ms / 1000))
        title = f"S3 with {args.delay_ms:g} ms added"
        return compare(args, database, title, s3_server.storage_options(slow))


def scale(args, database):
    """raylance alone, on ten times the tables too"""
    rows = []
    for count in (args.tables, sized(10, 2) * args.tables):
        database.grow_to(count)
        one_pass = partial(harness.in_new_process, measured, ours, database.root.root, {}, args)
        one_pass()
        database.change()
        seconds, peak = one_pass()
        database.check()
        rows.append((f"{count:,}", seconds, 1000 * seconds / count, peak >> 20))
    header = ("Tables", "Seconds", "ms a table", "Peak MiB")
    harness.print_table("A quarter changed, on a local disk", header, rows)


PARTS = {"local": local, "s3": s3, "scale": scale}


def compare(args, database, title, options):
    def one_pass(tool):
        return harness.in_new_process(measured, tool, database.root.root, options, args)

    def after_changes(tool):
        database.change()
        figures = one_pass(tool)
        database.check()
        return figures

    database.grow_to(args.tables)
    first = after_changes(ours)
    tools = {
        "`table.optimize()`, one table after another": partial(stock, 1),
        f"`table.optimize()` on {STOCK_THREADS} threads": partial(stock, STOCK_THREADS),
        "`maintain`": ours,
    }
    runs = [{name: after_changes(t) for name, t in tools.items()} for _ in range(args.repeat)]
    figures = {
        name: [*map(statistics.median, zip(*(run[name] for run in runs), strict=True))]
        for name in tools
    }
    figures["`maintain`, its first pass ever"] = first
    figures["`maintain`, with no table changed"] = one_pass(ours)
    base = next(iter(figures.values()))[0]
    rows = [
        (name, seconds, f"{base / seconds:.1f}x", int(peak) >> 20)
        for name, (seconds, peak) in figures.items()
    ]
    title += f": {args.tables:,} tables of {args.rows:,} rows, a quarter changed"
    harness.print_table(title, ("One pass", "Seconds", "Speed", "Peak MiB"), rows)


def measured(tool, uri, options, args):
    """Return the seconds and the peak memory of a pass."""
    with harness.PeakMemory(interval=0.25) as memory:
        seconds, _ = harness.timed(tool, uri, options or None, args.retention)
    return seconds, memory.largest


def ours(uri, options, retention):
    summary = raylance.maintain(uri, retention=retention, storage_options=options, engine="local")
    assert summary.ok, summary


def stock(threads, uri, options, retention):
    db, age = lancedb.connect(uri, storage_options=options), parse_duration(retention, "retention")
    with ThreadPoolExecutor(threads) as pool:
        list(
            pool.map(
                lambda name: db.open_table(name).optimize(cleanup_older_than=age), db.list_tables()
            )
        )


class Database:
    """Copies of one table. Passes leave the unchanged ones as they are, so all tools share them."""

    def __init__(self, root, idle, changed):
        self.root, self._idle, self._changed, self._tables = root, idle, changed, []

    def grow_to(self, count):
        new = [self.root / f"t{number:05}.lance" for number in range(len(self._tables), count)]
        self._tables += new
        self._fill(new, self._idle)

    def change(self):
        self._fill(self._tables[::CHANGED_EVERY], self._changed)

    def check(self):
        """Each changed table has all its rows, and all are in every index."""
        rows = lance.dataset(self._changed).count_rows()
        for table in self._tables[::CHANGED_EVERY]:
            uri, options = f"{table.root}/{table.path}", dict(table.current_options)
            dataset = lance.dataset(uri, storage_options=options)
            assert dataset.count_rows() == rows
            for index in dataset.describe_indices():
                covered = {id_ for segment in index.segments for id_ in segment.fragment_ids}
                assert covered >= set(dataset.fragment_ids()), (uri, index.name)

    def _fill(self, tables, template):
        def fill(table):
            table.delete_folder()
            if table.is_local:
                shutil.copytree(template, Path(table.root, table.path), copy_function=os.link)
                return
            for file in filter(Path.is_file, template.rglob("*")):
                (table / str(file.relative_to(template))).write(file.read_bytes())

        in_parallel(fill, tables)
        harness.flush_writes()


def some_rows(args, ids, seed):
    rng = np.random.default_rng(seed)
    centres = np.random.default_rng(0).normal(size=(32, args.dimensions))
    points = rng.choice(centres, len(ids)) + rng.normal(0, 0.5, (len(ids), args.dimensions))
    words = rng.zipf(1.3, (len(ids), 30)) % 5000
    return pa.table(
        {
            "id": ids,
            "vector": pa.FixedSizeListArray.from_arrays(
                points.astype("f").ravel(), args.dimensions
            ),
            "text": [" ".join(f"w{word}" for word in row) for row in words],
            "kind": [f"kind {number}" for number in rng.integers(20, size=len(ids))],
        }
    )


def write_table(args, path):
    table = lancedb.connect(path.parent).create_table(
        path.stem, some_rows(args, np.arange(args.rows), 1)
    )
    vectors = IvfPq(max_iterations=sized(50, 1))
    for column, config in {
        "vector": vectors,
        "text": FTS(),
        "id": BTree(),
        "kind": Bitmap(),
    }.items():
        table.create_index(column, config=config)


def change(args, dataset):
    """Change 5% of the rows."""
    count = args.rows // 50
    dataset.insert(some_rows(args, args.rows + np.arange(count), 2))
    upsert = dataset.merge_insert("id").when_matched_update_all().when_not_matched_insert_all()
    upsert.execute(some_rows(args, np.arange(count) * 50, 3))
    dataset.delete("id % 100 = 1")
