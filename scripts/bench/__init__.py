"""The benchmarks. Import this package before Ray, which it keeps on this machine."""

import compileall
import os
import sys
import warnings
from pathlib import Path

import raylance
from raylance.cli import local_ray

SCRIPTS = Path(__file__).resolve().parents[1]
sys.path.append(str(SCRIPTS.parent / "tests/support"))

# The test suite is confined already, and so is each process that a benchmark starts.
if not os.environ.get("RAY_USAGE_STATS_REPORT_URL", "").startswith("http://127.0.0.1:"):
    # `confine` moves HOME; downloaded models should outlive the run.
    os.environ.setdefault("XDG_CACHE_HOME", str(Path.home() / ".cache"))
    local_ray.confine()
    # As any install has it. Under PYTHONDONTWRITEBYTECODE, each process would compile the source.
    compileall.compile_dir(Path(raylance.__file__).parent, quiet=1)
# Ray forks only to run other programs at once.
warnings.filterwarnings("ignore", "lance is not fork-safe|lancedb fork support")
