"""The entry point: `python scripts/bench NAME [arguments]`."""

import os
import sys

# Import this folder as a package. On the path, its `inspect` would hide the standard library's.
sys.path[0] = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))

from bench.command import main  # noqa: E402

main(sys.argv[1:])
