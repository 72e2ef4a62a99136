"""The `raylance` command: a thin shell over the API."""

import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Annotated, Literal, NoReturn

import typer

import raylance
from raylance import demo
from raylance.api import MAX_MANIFEST_BYTES, MEMORY_BUDGET
from raylance.errors import InvalidInputError, RaylanceError
from raylance.report import Progress, Report, printable
from raylance.terminal import progress_bars
from raylance.verification import Verification

app = typer.Typer(
    help="Optimize Lance tables in place, on Ray.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # they can show locals, and those hold credentials
)

Uri = Annotated[
    str, typer.Argument(metavar="URI", help="The table: a folder, or s3://bucket/path.")
]
Names = Annotated[
    list[str] | None,
    typer.Option("--name", metavar="INDEX", help="Only this index. May be repeated."),
]
Engine = Annotated[
    Literal["auto", "ray", "local"],
    typer.Option(help="Run tasks on Ray or on threads. auto takes Ray if it runs or would pay."),
]
MemoryBudget = Annotated[str, typer.Option(metavar="SIZE", help="The working memory of one task.")]
StorageOptions = Annotated[
    list[str] | None,
    typer.Option(
        "--storage-option",
        metavar="KEY=VALUE",
        help="A Lance storage option. May be repeated. Other users of this machine can see "
        "arguments, so prefer AWS_* variables for keys.",
    ),
]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Show the plan and cost; write nothing.")]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]


@app.command()
def recluster(
    uri: Uri,
    by: Annotated[
        list[str], typer.Option(metavar="COLUMN", help="A column that has a vector index.")
    ],
    engine: Engine = "auto",
    memory_budget: MemoryBudget = MEMORY_BUDGET,
    shuffle_budget: Annotated[
        str | None,
        typer.Option(metavar="SIZE", help="The bytes of one shuffle round, across the cluster."),
    ] = None,
    target_rows_per_fragment: Annotated[
        str | None, typer.Option(metavar="ROWS", help="Rows in a new fragment, roughly.")
    ] = None,
    max_manifest_bytes: Annotated[
        str, typer.Option(metavar="SIZE", help="Refuse if stable row ids would take more.")
    ] = MAX_MANIFEST_BYTES,
    storage_options: StorageOptions = None,
    dry_run: DryRun = False,
    json: Json = False,
) -> None:
    """Reorder rows so that near vectors are stored together, and keep every index."""
    _run(
        lambda on_progress: raylance.recluster(
            uri,
            by,
            storage_options=_parse_options(storage_options),
            engine=engine,
            memory_budget=memory_budget,
            shuffle_budget=shuffle_budget,
            target_rows_per_fragment=target_rows_per_fragment,
            max_manifest_bytes=max_manifest_bytes,
            dry_run=dry_run,
            on_progress=on_progress,
        ),
        json,
    )


@app.command()
def merge_indices(
    uri: Uri,
    names: Names = None,
    engine: Engine = "auto",
    memory_budget: MemoryBudget = MEMORY_BUDGET,
    storage_options: StorageOptions = None,
    dry_run: DryRun = False,
    json: Json = False,
) -> None:
    """Index the rows that are not indexed yet, and merge each index's segments."""
    _run(
        lambda on_progress: raylance.merge_indices(
            uri,
            names,
            storage_options=_parse_options(storage_options),
            engine=engine,
            memory_budget=memory_budget,
            dry_run=dry_run,
            on_progress=on_progress,
        ),
        json,
    )


@app.command()
def verify(
    uri: Uri,
    names: Names = None,
    sample: Annotated[bool, typer.Option("--sample", help="Check a sample, quickly.")] = False,
    engine: Engine = "auto",
    memory_budget: MemoryBudget = MEMORY_BUDGET,
    storage_options: StorageOptions = None,
    json: Json = False,
) -> None:
    """Check each index against a scan of the table. Exits with 1 if one is wrong."""
    _run(
        lambda _: raylance.verify(
            uri,
            names,
            sample=sample,
            storage_options=_parse_options(storage_options),
            engine=engine,
            memory_budget=memory_budget,
        ),
        json,
    )


@app.command("demo")
def run_demo(
    rows: Annotated[int, typer.Option(min=demo.MIN_ROWS, help="The table's size.")] = demo.ROWS,
) -> None:
    """Build a temporary table, recluster it on a local Ray, and compare queries' costs."""
    with _plain_errors():
        demo.run(rows)


def main() -> None:
    # Ray forks only to run other programs at once.
    warnings.filterwarnings("ignore", "lance is not fork-safe")
    app(prog_name="raylance")


def _run(call: Callable[[Callable[[Progress], None]], Report | Verification], json: bool) -> None:
    # Ray prints its workers' logs until the process ends, and stdout is for the result alone.
    stdout, sys.stdout = sys.stdout, sys.stderr
    with _plain_errors(), progress_bars() as on_progress:
        result = call(on_progress)
    print(result.to_json() if json else result, file=stdout, flush=True)
    raise typer.Exit(0 if result.ok else 1)


@contextmanager
def _plain_errors() -> Iterator[None]:
    try:
        yield
    except RaylanceError as error:
        _exit(2 if isinstance(error, InvalidInputError) else 1, str(error))
    except KeyboardInterrupt:
        _exit(130, "Stopped. Run the same command again to finish.")


def _exit(code: int, message: str) -> NoReturn:
    print(f"raylance: {printable(message)}", file=sys.stderr)
    raise typer.Exit(code)


def _parse_options(pairs: list[str] | None) -> dict[str, str] | None:
    options = {}
    for position, pair in enumerate(pairs or [], 1):
        key, equals, value = pair.partition("=")
        if not (key and equals):
            # By position, since the text may be a secret.
            raise InvalidInputError(f"--storage-option number {position} is not like KEY=VALUE.")
        options[key] = value
    return options or None
