"""Upkeep after small changes, beside LanceDB's `table.optimize()`, and in a fresh container.

The table has a vector, a full-text and two scalar indices. Each round changes some rows and makes
one call, which has read nothing before, as from cron. Figures are means over the rounds, since
both tools compact only in some. A first round is not counted: in it, both may split the partitions
of the new index, and raylance stores what drift is measured against.
"""

import argparse
import contextlib
import itertools
import os
import shutil
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import lance
import lancedb
import numpy as np
import stores

import raylance
from bench import harness
from bench.database import some_rows, write_table
from bench.harness import sized
from raylance.storage.location import Location, in_parallel
from raylance.units import parse_duration

CHANGES = ("append", "upsert", "delete")
CALLS = {
    "optimize": "raylance.optimize(uri, retention='7d', engine=engine)",
    "merge_indices": "raylance.merge_indices(uri, engine=engine)",
    "recluster": "raylance.recluster(uri, 'vector', engine=engine)",
    "verify": "raylance.verify(uri, engine=engine)",
}


def add_arguments(parser):
    parser.add_argument("parts", nargs="+", choices=PARTS, help="; ".join(
        f"{name}: {part.__doc__}" for name, part in PARTS.items()
    ))  # fmt: skip
    parser.add_argument("--rows", type=int, help="4,000, and for `fresh` 150,000")
    parser.add_argument("--dimensions", type=int, default=sized(128, 16))
    parser.add_argument("--changed", type=int, default=sized(200, 20), help="rows in each round")
    parser.add_argument(
        "--changes", nargs="+", choices=CHANGES, default=sized(CHANGES, CHANGES[1:2])
    )
    parser.add_argument("--rounds", type=int, default=sized(8, 1))
    parser.add_argument("--retention", default="7d", help="or `none`, which is 7d for LanceDB")
    parser.add_argument("--endpoint", help="of a moto server; by default, one is started")
    parser.add_argument("--calls", nargs="+", choices=CALLS, default=sized([*CALLS], ["optimize"]))
    parser.add_argument("--engine", choices=["local", "ray"], default="local", help="for `fresh`")


def run(args):
    for part in args.parts:
        rows = args.rows or sized(150_000 if part == "fresh" else 4000, 300)
        shape = argparse.Namespace(**vars(args) | {"rows": rows})
        path = args.cache / f"database-{rows}-{args.dimensions}.lance"
        PARTS[part](shape, harness.cached(path, partial(write_table, shape)))


def requests(args, base):
    """requests and commits, on loopback S3"""
    with contextlib.ExitStack() as stack:
        endpoint = args.endpoint or stack.enter_context(stores.moto_server())
        proxy = stack.enter_context(stores.proxy(endpoint))
        calls = itertools.count(100)

        def measure(path, change, tool):
            uri, options = stores.new_bucket(endpoint)
            root = Location(f"{uri}/t.lance", tuple(options.items()))
            files = filter(Path.is_file, path.rglob("*"))
            in_parallel(lambda f: (root / str(f.relative_to(path))).write(f.read_bytes()), files)
            for round_ in range(1 + args.rounds):
                dataset = lance.dataset(root.root, storage_options=options)
                change(dataset, round_)
                proxy.inject(None)
                # raylance keeps files by the options that it read them with.
                own = {"aws_endpoint": proxy.endpoint(), "timeout": f"{next(calls)}s"}
                tool(args, root.root, options | own)
                yield len(proxy.requests()), commits_since(dataset, root.root, options)

        compare(args, base, measure, "Requests", "Commits")


def seconds(args, base):
    """time, on a local disk"""

    def measure(path, change, tool):
        with harness.copy_of(path) as copy:
            for round_ in range(1 + args.rounds):
                # raylance keeps files by their path.
                copy = shutil.move(copy, Path(copy).with_name(f"t{round_}.lance"))
                change(dataset := lance.dataset(copy), round_)
                spent, _ = harness.timed(tool, args, str(copy), None)
                yield 1000 * spent, commits_since(dataset, copy, None)

    compare(args, base, measure, "ms", "Commits")


def fresh(args, base):
    """a first call with an empty numba cache, with a full one, and with precompiled kernels"""
    changed = harness.cached_copy(
        base,
        base.with_name(f"{base.stem}-upserted.lance"),
        lambda dataset: make_change(args, "upsert", dataset, 0),
    )
    with tempfile.TemporaryDirectory() as folder:
        names = itertools.count()
        empty = lambda: f"{folder}/{next(names)}"  # noqa: E731
        precompiled = {"RAYLANCE_KERNELS_DIR": empty()}
        if harness.is_tiny:
            harness.say_left_out("precompiling")
        else:
            command = [sys.executable, "-m", "raylance", "precompile"]
            subprocess.run(command, env=os.environ | precompiled, check=True, capture_output=True)
        rows = []
        for name in args.calls:
            cold = {"NUMBA_CACHE_DIR": empty(), "RAYLANCE_KERNELS_DIR": empty()}
            first, again = in_container(args, changed, name, cold, calls=2)
            settings = sized([cold, {"NUMBA_CACHE_DIR": empty(), **precompiled}], [])
            others = [in_container(args, changed, name, s, calls=1)[0] for s in settings]
            rows.append((f"`{name}`", first, again, *others, f"{first - again:+.2f}"))
    header = ["Call", "Empty cache", "Second call", *sized(["Full cache", "Precompiled"], [])]
    title = f"Seconds in a new process, on {args.rows:,} rows, with engine={args.engine!r}"
    harness.print_table(title, [*header, "added"], rows)


PARTS = {"requests": requests, "seconds": seconds, "fresh": fresh}


def in_container(args, table, name, environment, calls):
    """The seconds of each of some calls in one new process, each on its own copy of the table.

    Ray and raylance's actors have started, and its workers have imported, before the first.
    """
    setup = f"import raylance; engine = {args.engine!r}"
    if args.engine == "ray":
        setup += f"""
import sys; sys.path.append({str(Path(__file__).parents[1])!r})
from bench import harness
harness.start_ray()
harness.warm_up(lambda uri: raylance.recluster(uri, 'v', engine='ray'))"""
    options = {"env": os.environ | environment}
    with harness.timer_process(sys.executable, setup, **options) as timed:
        measure = partial(timed, f"assert {CALLS[name]}.ok")
        return [harness.median_on_copies(table, measure, 1) for _ in range(calls)]


def compare(args, base, measure, *units):
    key = partial(raylance.recluster, by="vector", engine="local")
    tables = {"no": base, "yes": harness.cached_copy(base, base.with_stem(f"{base.stem}-key"), key)}
    tables = sized(tables, {"yes": tables["yes"]})
    rows = []
    for change, (has_key, path) in itertools.product(args.changes, tables.items()):
        theirs, own = (
            np.mean([*measure(path, partial(make_change, args, change), tool)][1:], axis=0)
            for tool in (stock, ours)
        )
        cells = (f"{figure:,.1f}" for pair in zip(theirs, own, strict=True) for figure in pair)
        rows.append((change, has_key, *cells, f"{own[0] / theirs[0]:.2f}x"))
    header = (f"{unit}: {tool}" for unit in units for tool in ("stock", "ours"))
    title = f"{args.changed:,} rows in {args.rows:,}, {args.rounds} rounds"
    title += f", retention {args.retention}"
    harness.print_table(title, ("Change", "Key", *header, f"{units[0]}: ratio"), rows)


def make_change(args, change, dataset, round_):
    chosen = np.random.default_rng(round_).choice(args.rows, args.changed, replace=False)
    if change == "append":
        ids = args.rows + round_ * args.changed + np.arange(args.changed)
        dataset.insert(some_rows(args, ids, 10 + round_))
    elif change == "upsert":
        upsert = dataset.merge_insert("id").when_matched_update_all().when_not_matched_insert_all()
        upsert.execute(some_rows(args, chosen, 10 + round_))
    else:
        dataset.delete(f"id IN ({', '.join(map(str, chosen))})")


def commits_since(before, uri, options):
    """Count the commits, and check that they kept every row and left none unindexed."""
    after = lance.dataset(uri, storage_options=options)
    assert after.count_rows() == before.count_rows()
    for index in after.describe_indices():
        covered = {id_ for segment in index.segments for id_ in segment.fragment_ids}
        assert covered >= set(after.fragment_ids()), index.name
    return after.version - before.version


def retention(args):
    return None if args.retention == "none" else parse_duration(args.retention, "retention")


def ours(args, uri, options):
    report = raylance.optimize(
        uri, retention=retention(args), storage_options=options, engine="local"
    )
    assert report.ok, report


def stock(args, uri, options):
    folder, _, name = uri.removesuffix(".lance").rpartition("/")
    table = lancedb.connect(folder, storage_options=options).open_table(name)
    table.optimize(cleanup_older_than=retention(args))
