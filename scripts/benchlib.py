"""What the benchmarks share. Import it before Ray, which it keeps on this machine."""

import argparse
import compileall
import contextlib
import multiprocessing
import os
import shutil
import statistics
import tempfile
import threading
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import lance
import psutil
from rich import box
from rich.console import Console
from rich.table import Table

from raylance.cli import local_ray
from raylance.cli.sample_table import write_mixture

# `confine` moves HOME; downloaded models should outlive the run.
os.environ.setdefault("XDG_CACHE_HOME", str(Path.home() / ".cache"))
local_ray.confine()
# As any install has it. Under PYTHONDONTWRITEBYTECODE, each process would compile the source.
compileall.compile_dir(Path(local_ray.__file__).parent, quiet=1)
# Ray forks only to run other programs at once.
warnings.filterwarnings("ignore", "lance is not fork-safe")


def timed(action, *args, **kwargs):
    """Return (seconds, result)."""
    start = time.perf_counter()
    result = action(*args, **kwargs)
    return time.perf_counter() - start, result


def print_table(title, header, rows):
    """As Markdown, ready for the docs."""
    table = Table(*header, box=box.MARKDOWN)
    for row in rows:
        table.add_row(*(f"{cell:,.2f}" if isinstance(cell, float) else str(cell) for cell in row))
    console = Console(width=200, markup=False, highlight=False)
    console.print(f"\n{title}")
    console.print(table)


def cached(path, build):
    """The table at `path`, made by `build(path)` the first time. Change only copies of it."""
    path = Path(path)
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            build(Path(folder, path.name))
            Path(folder, path.name).rename(path)
    return path


@contextlib.contextmanager
def copy_of(path):
    """A temporary copy of a table. Hard links are safe, as Lance never changes a file."""
    with tempfile.TemporaryDirectory(dir=Path(path).parent) as folder:
        copy = shutil.copytree(path, Path(folder, Path(path).name), copy_function=os.link)
        os.sync()  # so that a timing does not pay for earlier writes
        yield copy


class PeakMemory:
    """Within `with`, samples this process and its descendants.

    `peaks` has the most that any process of each name held. Shared memory is left out: Ray's
    object store has a fixed size, and would count once for each process that maps it.
    """

    def __init__(self, interval=0.05):
        self.peaks = {}
        self._interval = interval
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._watch)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._stop.set()
        self._thread.join()

    @property
    def largest(self):
        return max(self.peaks.values())

    def _watch(self):
        driver = psutil.Process()
        while True:
            for process in [driver, *driver.children(recursive=True)]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    name = "driver" if process is driver else _role(process)
                    memory = process.memory_info()
                    self.peaks[name] = max(self.peaks.get(name, 0), memory.rss - memory.shared)
            if self._stop.wait(self._interval):
                return


def _role(process):
    """Ray titles a worker `ray::IDLE`, `ray::task` or `ray::Actor.method`."""
    title = " ".join(process.cmdline()[:1])
    if not title.startswith("ray::"):
        return process.name()
    name = title.removeprefix("ray::").split(".")[0].strip()
    return "worker" if name.isupper() or name.islower() else name


def warm_up(job):
    """Run `job(path)` on a small indexed table, so that workers have started and imported."""
    with tempfile.TemporaryDirectory() as folder:
        dataset = write_mixture(Path(folder), 20_000, 16, fragment_rows=1_000)
        dataset.create_index("v", "IVF_FLAT", num_partitions=16)
        job(folder)


def median_seconds(path, action, repeat):
    """The median time of `action(copy)`, each on a new copy of a table."""
    seconds = []
    for _ in range(repeat):
        with copy_of(path) as copy:
            seconds.append(timed(action, copy)[0])
    return statistics.median(seconds)


def scan_cost(path, filters):
    """The mean reads and bytes of stock filtered scans, once metadata and indices are cached."""
    dataset = lance.dataset(path, block_size=65536)
    for _ in range(2):
        dataset.io_stats_incremental()
        for where in filters:
            dataset.to_table(filter=where)
    stats = dataset.io_stats_incremental()
    return stats.read_iops / len(filters), stats.read_bytes / len(filters)


def in_new_process(function, *args):
    """So that imports are paid for again, and memory is not left over from earlier work."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def argument_parser(description):
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--cache", type=Path, required=True, help="where built tables are kept")
    parser.add_argument("--repeat", type=int, default=3, help="runs for each median")
    return parser


def compact(path):
    lance.dataset(path).optimize.compact_files()
