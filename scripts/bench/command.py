"""Run a benchmark: python scripts/bench NAME [arguments]

`NAME --help` describes its arguments. `NAME --tiny` runs it in seconds, to show that it works.
"""

import argparse
import ast
import importlib
import tempfile
from pathlib import Path

from bench import harness


def main(arguments):
    summaries = benchmarks()
    listing = "\n".join(f"  {name:15}{summary}" for name, summary in summaries.items())
    chooser = _parser("python scripts/bench", f"{__doc__}\n{listing}")
    chooser.add_argument("name", choices=summaries, metavar="NAME")
    name = chooser.parse_args(arguments[:1]).name
    benchmark = importlib.import_module(f"bench.{name}")

    # The defaults of the other arguments depend on this one.
    size = argparse.ArgumentParser(add_help=False)
    size.add_argument("--tiny", action="store_true", help="a trial whose figures mean nothing")
    harness.is_tiny = size.parse_known_args(arguments)[0].tiny
    parser = _parser(f"{chooser.prog} {name}", benchmark.__doc__, parents=[size])
    harness.add_common_arguments(parser)
    if hasattr(benchmark, "add_arguments"):
        benchmark.add_arguments(parser)
    args = parser.parse_args(arguments[1:])
    with tempfile.TemporaryDirectory() as temporary:
        # Tiny tables have the names of the full ones, so they get a folder of their own.
        args.cache = Path(args.cache or temporary, harness.sized("", "tiny")).resolve()
        args.cache.mkdir(parents=True, exist_ok=True)
        benchmark.run(args)


def benchmarks():
    """Return the summary of each module that has a `run(args)`, by name, without importing it."""
    modules = {
        file.stem: ast.parse(file.read_bytes())
        for file in sorted(Path(__file__).parent.glob("*.py"))
    }
    return {
        name: ast.get_docstring(module).splitlines()[0]
        for name, module in modules.items()
        if any(isinstance(node, ast.FunctionDef) and node.name == "run" for node in module.body)
    }


def _parser(prog, description, **options):
    as_written = argparse.RawDescriptionHelpFormatter
    return argparse.ArgumentParser(
        prog, description=description, formatter_class=as_written, **options
    )
