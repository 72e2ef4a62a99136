"""The megabytes that a recluster sorts for each CPU second, from S3 to S3, on a warm Ray.

It counts the user and system time of the driver, of Ray's processes and of the workers, but not of
the S3 server (scripts/s3_server.py). The megabytes are those of the data files. The time includes
remapping the table's IVF_PQ index, and the commits.
"""

import contextlib
from collections import Counter

import lance
import psutil
import s3_server

import raylance
from bench import harness, search, tables, tune
from bench.harness import print_table, role_of, timed
from bench.storage import stored_bytes

TABLES = {"mixture": tables.mixture}
TABLES |= {
    name: lambda folder, name=name: tune.with_default_index(folder, name)
    for name in ("sentences", "words", "vocabulary")
}
ROLES = ("worker", "Coordinator", "driver")


def cpu_seconds(left_out):
    """By role, the time of this process and its descendants, with that of children that ended."""
    driver, seconds = psutil.Process(), Counter()
    for process in {driver, *driver.children(recursive=True)} - left_out:
        with contextlib.suppress(psutil.NoSuchProcess):
            role = "driver" if process is driver else role_of(process)
            seconds[role if role in ROLES else "other"] += sum(process.cpu_times()[:4])
    return seconds


def measure(path, endpoint, server, args):
    """Yield a row for a shuffle in memory, and one for a shuffle through scratch files."""
    size, options = stored_bytes(path / "data"), s3_server.storage_options(endpoint)
    written = lance.dataset(uri := search.uploaded(endpoint, path), storage_options=options)
    for way in args.shuffle:
        budget = size // 4 if way == "scratch" else None
        before = cpu_seconds(server)
        wall, report = timed(
            raylance.recluster, uri, "v", storage_options=options, shuffle_budget=budget
        )
        spent = cpu_seconds(server) - before
        assert (report.engine, report.rows_rewritten) == ("ray", written.count_rows())
        assert (report.shuffle_rounds > 1) == (way == "scratch")
        written.checkout_version(written.version).restore()
        by_role = (float(spent[role]) for role in (*ROLES, "other"))
        yield [path.stem, way, size / 1e6, wall, *by_role, size / 1e6 / spent.total()]


def add_arguments(parser):
    parser.add_argument("--table", nargs="+", choices=TABLES, default=["mixture", "sentences"])
    ways = ["memory", "scratch"]
    parser.add_argument("--shuffle", nargs="+", choices=ways, default=ways)
    parser.add_argument("--endpoint", help="of a running s3_server.py")


def run(args):
    paths, driver = [TABLES[name](args.cache) for name in args.table], psutil.Process()
    with contextlib.ExitStack() as stack:
        earlier = set(driver.children(recursive=True))
        endpoint = args.endpoint or stack.enter_context(search.new_server())
        server = set(driver.children(recursive=True)) - earlier
        harness.start_ray(object_store_memory=4 << 30)
        if not harness.is_tiny:
            harness.warm_up(lambda folder: raylance.recluster(folder, "v"))
        rows = [row for path in paths for row in measure(path, endpoint, server, args)]
    header = ["Table", "Shuffle", "MB", "Seconds", "CPU: workers", "coordinator", "driver"]
    header += ["Ray and commit actor", "MB for each CPU second"]
    print_table("Sorting through S3", header, rows)
