"""Progress bars. They go to stderr, and only to a terminal, so that logs and pipes stay clean."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import rich.progress
from rich.console import Console

from raylance.report import Progress, printable


@contextmanager
def progress_bars() -> Iterator[Callable[[Progress], None]]:
    """Yield an `on_progress` that draws one bar for each phase."""
    bars = rich.progress.Progress(
        rich.progress.SpinnerColumn(),
        # A phase may name an index, and a name is not markup.
        rich.progress.TextColumn("{task.description}", markup=False),
        rich.progress.BarColumn(),
        rich.progress.MofNCompleteColumn(),
        rich.progress.TimeElapsedColumn(),
        console=Console(stderr=True),
        transient=True,
        disable=not sys.stderr.isatty(),
    )
    tasks: dict[str, rich.progress.TaskID] = {}

    def show(progress: Progress) -> None:
        if progress.phase not in tasks:
            tasks[progress.phase] = bars.add_task(printable(progress.phase))
        bars.update(tasks[progress.phase], completed=progress.done, total=progress.total)

    with bars:
        yield show
