"""Recluster a table while another process deletes, updates, upserts and appends.

soak    Reclusters of the mixture table under a write every 200 ms, beside stock compact_files.
limit   Ever faster writes to that table, until reclusters stop finishing.
s3      The same for a small table on a loopback S3 server, with 20 ms added to each request.
"""

import argparse
import contextlib
import itertools
import multiprocessing
import statistics
import sys
import time
import uuid
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import lance
import numpy as np
import pyarrow as pa

import raylance
from raylance.cli.sample_table import with_payload, write_mixture
from raylance.errors import ConflictError

sys.path.append(str(Path(__file__).parents[1]))
import bench.harness  # first: it confines Ray, and puts tests/support on the path
import stores
from bench.harness import cached, copy_of, print_table, start_ray, timed, warm_up

WRITES = ["delete", "update", "upsert", "append"]
ROWS_PER_WRITE = 10
QUIET = "0x0"
LOADS = {
    "soak": ["1x200"],
    "limit": ["1x100", "1x50", "1x0", "2x0", "4x0"],
    "s3": ["1x1000", "1x500", "1x0", "2x0", "4x0"],
}
HEADER = ["job", "writers x ms", "writes/s", "finished", "redone", "median s", "x quiet"]
HEADER += ["failed writes", "wrong rows"]


def build(path, rows, dimensions=256, fragments=20):
    dataset = write_mixture(path, rows, dimensions, rows // fragments)
    partitions = min(256, rows // 500)
    dataset.create_index("v", "IVF_PQ", num_partitions=partitions, num_sub_vectors=dimensions // 8)


def write(dataset, kind, ids, text):
    where = f"id IN ({', '.join(map(str, ids))})"
    if kind == "delete":
        return dataset.delete(where)
    if kind == "update":
        return dataset.update({"text": f"'{text}'"}, where)
    shape = len(ids), dataset.schema.field("v").type.list_size
    vectors = with_payload(np.random.default_rng(ids[0]).random(shape, np.float32), 0)["v"]
    rows = pa.table([ids, [text] * len(ids), vectors], schema=dataset.schema)
    if kind == "append":
        return dataset.insert(rows)
    merge = dataset.merge_insert("id").when_matched_update_all().when_not_matched_insert_all()
    return merge.execute(rows)


def keep_writing(uri, options, interval, share, shares, pipe):
    """Write until told to stop, then send the log. Writers touch different rows, all over."""
    dataset = lance.dataset(uri, storage_options=options)
    rows, rng, log = dataset.count_rows(), np.random.default_rng(), []
    due = time.monotonic()
    for number, kind in enumerate(itertools.cycle(WRITES)):
        ids = rng.choice(rows // shares, ROWS_PER_WRITE, replace=False) * shares + share
        ids = (ids + (number + 1) * rows * (kind == "append")).tolist()
        try:
            dataset.checkout_latest()
            write(dataset, kind, ids, text := f"write {number}")
            log.append((time.monotonic(), kind, ids, text))
        except Exception as error:
            print(f"An outside {kind} failed: {error}", file=sys.stderr)
            log.append((time.monotonic(), "failed", [], ""))
        if number == 0:
            pipe.send("writing")
        due = max(due + interval, time.monotonic())
        if pipe.poll(max(due - time.monotonic(), 0)):
            return pipe.send(log)
    return None


@contextlib.contextmanager
def writers(uri, options, count, interval):
    """Yield a list, which holds the writers' logs once the block has ended."""
    context, log, pipes = multiprocessing.get_context("spawn"), [], []
    with contextlib.ExitStack() as stack:
        for share in range(count):
            ours, theirs = context.Pipe()
            arguments = uri, options, interval, share, count, theirs
            process = context.Process(target=keep_writing, args=arguments)
            process.start()
            stack.callback(process.kill)
            theirs.close()
            pipes.append(ours)
        for pipe in pipes:
            pipe.recv()
        yield log
        for pipe in pipes:
            pipe.send("stop")
        for pipe in pipes:
            log += pipe.recv()


def wrong_rows(before, after, log):
    """Rows that are lost, doubled, back from deletion, or not as the last write left them."""

    def texts(dataset):
        return zip(*dataset.to_table(["id", "text"]).to_pydict().values(), strict=True)

    expected = dict(texts(before))
    for _, kind, ids, text in log:
        for id_ in ids:
            if kind == "delete":
                expected.pop(id_, None)
            elif kind != "update" or id_ in expected:
                expected[id_] = text
    difference = Counter(expected.items())
    difference.subtract(texts(after))
    return sum(map(abs, difference.values()))


class Run(NamedTuple):
    finished: bool
    redone: int
    seconds: float
    writes_per_second: float
    failed_writes: int
    wrong_rows: int


def run_once(job, uri, options, load):
    count, interval = map(int, load.split("x"))
    before = lance.dataset(uri, storage_options=options)
    with writers(uri, options, count, interval / 1000) as log:
        start = time.monotonic()
        seconds, (finished, redone) = timed(job, uri, options)
    after = lance.dataset(uri, storage_options=options)
    assert raylance.verify(after, sample=True, engine="local").ok
    rate = sum(start <= entry[0] <= start + seconds for entry in log) / seconds
    failed = sum(entry[1] == "failed" for entry in log)
    return Run(finished, redone, seconds, rate, failed, wrong_rows(before, after, log))


def recluster(uri, options=None):
    try:
        return True, len(raylance.recluster(uri, "v", storage_options=options).redone)
    except ConflictError:
        return False, 0


def compact_files(uri, options):
    try:
        lance.dataset(uri, storage_options=options).optimize.compact_files()
    except (OSError, RuntimeError, lance.commit.CommitConflictError) as error:
        if "conflict" not in str(error).lower():
            raise
        return False, 0
    return True, 0


def measure(job, new_table, loads, runs):
    """A row for the quiet table, then one for each load until no run finishes."""
    quiet = None
    for load in [QUIET, *loads]:
        results = []
        for _ in range(min(runs, 5) if load == QUIET else runs):
            with new_table() as (uri, options):
                results.append(run_once(job, uri, options, load))
            print(job.__name__, load, results[-1], file=sys.stderr)
        finished, redone, seconds, rates, failed, wrong = zip(*results, strict=True)
        median = statistics.median(seconds)
        quiet = quiet or median
        outcome = [f"{sum(finished)} of {len(results)}", sum(redone), median, median / quiet]
        rate = float(statistics.mean(rates))
        yield [job.__name__, load, rate, *outcome, sum(failed), sum(wrong)]
        if not any(finished):
            return


@contextlib.contextmanager
def tables_on_s3():
    """Yield a maker of tables. Jobs and the writer alike go through the slow proxy."""
    with stores.moto_server() as endpoint, stores.proxy(endpoint, delay=0.02) as proxy:
        bucket, direct = stores.new_bucket(endpoint)

        @contextlib.contextmanager
        def new_table(source):
            uri = f"{bucket}/{uuid.uuid4().hex}"
            session = lance.file.LanceFileSession(uri, storage_options=direct)
            for file in filter(Path.is_file, source.rglob("*")):
                session.upload_file(file, str(file.relative_to(source)))
            yield uri, direct | {"aws_endpoint": proxy.endpoint()}

        yield new_table


@contextlib.contextmanager
def local_table(source):
    with copy_of(source) as copy:
        yield str(copy), None


def main():
    as_written = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=as_written)
    bench.harness.add_common_arguments(parser)
    parser.add_argument("what", choices=LOADS)
    parser.add_argument("--rows", type=int, default=1_000_000, help="of the local table")
    parser.add_argument("--loads", nargs="+", help="2x50 is two writers, each with 50 ms a write")
    parser.add_argument("--engine", choices=["ray", "local"], default="ray")
    parser.set_defaults(repeat=None)
    arguments = parser.parse_args()
    what, rows = arguments.what, arguments.rows
    runs = arguments.repeat or (20 if what == "soak" else 3)
    with contextlib.ExitStack() as stack:
        if what == "s3":
            source = cached(arguments.cache / "soak-s3.lance", lambda p: build(p, 8000, 16, 4))
            new_table = stack.enter_context(tables_on_s3())
        else:
            name = "mixture.lance" if rows == 1_000_000 else f"mixture-{rows}.lance"
            source, new_table = (
                cached(arguments.cache / name, lambda p: build(p, rows)),
                local_table,
            )
        if arguments.engine == "ray":
            start_ray()
        warm_up(recluster)
        results = [
            row
            for job in ([recluster, compact_files] if what == "soak" else [recluster])
            for row in measure(job, lambda: new_table(source), arguments.loads or LOADS[what], runs)
        ]
    print_table(f"{what}: {source.name}", HEADER, results)
    # Several writers can make each other fail.
    return any(row[-1] or (row[-2] and what == "soak") for row in results if row[0] == "recluster")


if __name__ == "__main__":
    sys.exit(main())
