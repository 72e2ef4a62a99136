"""Settings that keep a Ray and an S3 client of our own on this machine, for the demo and tests."""

import atexit
import logging
import os
import shutil
import socket
import tempfile
from pathlib import Path
from typing import Any


def confine() -> None:
    """Call before `import ray`. It moves HOME, so it is for processes that raylance owns."""
    home = tempfile.mkdtemp(prefix="rl", dir="/tmp")  # short: Ray's sockets lie below it
    atexit.register(shutil.rmtree, home, ignore_errors=True)
    # The only switch for a Ray head's question to cloud metadata addresses.
    Path(home, "ray_bootstrap_config.yaml").write_text("{}")
    # Where Ray notes the latest cluster, so that nobody else joins ours, nor we theirs.
    Path(home, "ray").mkdir()
    # Bound and never listening: usage reports are refused at once.
    unused = socket.socket()
    unused.bind(("127.0.0.1", 0))
    atexit.register(unused.close)
    for address in ("RAY_ADDRESS", "RAY_API_SERVER_ADDRESS"):
        os.environ.pop(address, None)
    os.environ.update(
        HOME=home,
        RAY_TMPDIR=home,
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
        RAY_USAGE_STATS_ENABLED="0",
        RAY_USAGE_STATS_REPORT_URL=f"http://127.0.0.1:{unused.getsockname()[1]}",
        RAY_ENABLE_UV_RUN_RUNTIME_ENV="0",
        AWS_EC2_METADATA_DISABLED="true",
    )


def start_ray(**options: Any) -> None:
    """Start a Ray of this process's own, after `confine`."""
    import ray

    ray.init(
        address="local",
        include_dashboard=False,
        logging_level=logging.ERROR,
        **options,
    )
