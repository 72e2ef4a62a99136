import os
import socket
import subprocess
import sys
import uuid
from pathlib import Path
from typing import NamedTuple

import pytest
import tenacity

from raylance import loopback

# `confine` moves HOME; uv should still find its downloads.
os.environ.setdefault("XDG_CACHE_HOME", str(Path.home() / ".cache"))
loopback.confine()

pytest.register_assert_rewrite("index_kinds", "judges", "tables")


class SharedRay:
    """A 2-CPU Ray that tests share, since each start costs seconds."""

    def start(self):
        import ray

        if not ray.is_initialized():
            loopback.start_ray(num_cpus=2, object_store_memory=1 << 30)

    def stop(self):
        import ray

        ray.shutdown()


@pytest.fixture(scope="session")
def shared_ray():
    """Call `.stop()` before starting a cluster of your own; `ray_cluster` starts this one again."""
    shared = SharedRay()
    yield shared
    shared.stop()


@pytest.fixture
def ray_cluster(shared_ray):
    shared_ray.start()
    return shared_ray


class S3(NamedTuple):
    uri: str
    """An empty prefix, with no trailing slash."""
    storage_options: dict


@pytest.fixture(scope="session")
def s3_endpoint():
    """A moto server, in its own process so that it does not wait for the tests' GIL."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            connect = tenacity.Retrying(
                wait=tenacity.wait_fixed(0.1), stop=tenacity.stop_after_delay(120), reraise=True
            )
            connect(socket.create_connection, ("127.0.0.1", port)).close()
            yield f"http://127.0.0.1:{port}"
        finally:
            server.kill()


@pytest.fixture
def s3(s3_endpoint):
    import boto3

    keys = {"aws_access_key_id": "test-key-id", "aws_secret_access_key": "test-secret-key"}
    bucket = f"bucket-{uuid.uuid4().hex[:12]}"
    client = boto3.client("s3", endpoint_url=s3_endpoint, region_name="us-east-1", **keys)
    client.create_bucket(Bucket=bucket)
    options = {**keys, "aws_region": "us-east-1", "aws_endpoint": s3_endpoint, "allow_http": "true"}
    return S3(f"s3://{bucket}/tables", options)


@pytest.fixture(scope="session")
def live_templates(tmp_path_factory):
    """Where `others.build` made a table, by whether it has stable row ids."""
    import others

    return {s: others.build(tmp_path_factory.mktemp("live"), s).uri for s in (False, True)}


@pytest.fixture(params=[False, True], ids=["addresses", "stable ids"])
def live_table(request, live_templates, tmp_path):
    import others

    return others.copy(live_templates[request.param], tmp_path)
