"""Run a real S3 server, Ceph's RADOS Gateway, on loopback until interrupted.

    apt-get install --no-install-recommends radosgw ceph-mon ceph-osd
    python scripts/s3_server.py --delay-ms 20

It prints the `storage_options` of an empty bucket. Objects live in memory, and go with the server.
Ceph's manager, which holds its telemetry, is not started, and every address is 127.0.0.1.
"""

import argparse
import contextlib
import fcntl
import json
import multiprocessing
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from pathlib import Path

import boto3
import tenacity

HOST = "127.0.0.1"
KEYS = {"aws_access_key_id": "loopback-key-id", "aws_secret_access_key": "loopback-secret-key"}
_CHUNK_BYTES = 1 << 18
_CONFIG = """
[global]
fsid = {fsid}
mon_host = [v2:{host}:{monitor_port}]
public_addr = {host}
cluster_addr = {host}
ms_bind_msgr1 = false
auth_cluster_required = none
auth_service_required = none
auth_client_required = none
ms_mon_client_mode = crc
run_dir = {folder}
crash_dir = {folder}
log_file = {folder}/$name.log
mon_cluster_log_file = {folder}/cluster.log
mon_data = {folder}/mon
mon_data_avail_crit = 0
osd_data = {folder}/osd
osd_objectstore = memstore
memstore_device_bytes = {capacity}
osd_pool_default_size = 1
osd_pool_default_pg_num = 4
osd_pool_default_pg_autoscale_mode = off
osd_crush_chooseleaf_type = 0
paxos_propose_interval = 0.05
rgw_data = {folder}
rgw_frontends = beast endpoint={gateway}:{port} tcp_nodelay=1
rgw_thread_pool_size = 8
# Checksums and logs, even those kept in memory, cost more than a small read does.
ms_crc_data = false
debug_ms = 0/0
debug_osd = 0/0
debug_rgw = 0/0
"""


@contextlib.contextmanager
def running(capacity=16 << 30, gateway=HOST):
    """Yields the endpoint of a new server: one monitor, one storage daemon and the gateway.

    Only the gateway can have another address than loopback, for a host of `stress/hosts.py`.
    """
    if not all(map(shutil.which, ["ceph-mon", "ceph-osd", "radosgw"])):
        sys.exit("Ceph is missing: apt-get install radosgw ceph-mon ceph-osd")
    with contextlib.ExitStack() as stack:
        # A short path, since Ceph's sockets lie in it.
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="s3", dir="/tmp")))
        fsid, monitor_port, port = str(uuid.uuid4()), _free_port(), _free_port()
        settings = {"fsid": fsid, "monitor_port": monitor_port, "port": port, "capacity": capacity}
        settings |= {"host": HOST, "gateway": gateway, "folder": folder}
        (folder / "ceph.conf").write_text(_CONFIG.format(**settings))
        (folder / "osd").mkdir()
        config = ["-c", folder / "ceph.conf"]

        def run(program, *arguments):
            done = subprocess.run([program, *config, *arguments], capture_output=True, timeout=120)
            if done.returncode:
                raise RuntimeError(f"{program} failed: {done.stderr.decode()}")

        def start(program, *arguments):
            command = [program, *config, "--foreground", *arguments]
            daemon = stack.enter_context(subprocess.Popen(command, stderr=subprocess.DEVNULL))
            stack.callback(daemon.kill)

        run("ceph-mon", "--mkfs", "--id", "a", "--public-addr", f"{HOST}:{monitor_port}")
        start("ceph-mon", "--id", "a", "--public-addr", f"{HOST}:{monitor_port}")
        _wait_for(HOST, monitor_port)
        run("ceph", "osd", "new", osd := str(uuid.uuid4()))
        run("ceph-osd", "--id", "0", "--mkfs", "--osd-uuid", osd)
        start("ceph-osd", "--id", "0")
        key, secret = KEYS.values()
        user = ["--uid=raylance", "--display-name=raylance", f"--access-key={key}"]
        run("radosgw-admin", "user", "create", *user, f"--secret={secret}")
        start("radosgw")
        _wait_for(gateway, port)
        yield f"http://{gateway}:{port}"


def client(endpoint):
    return boto3.client("s3", endpoint_url=endpoint, region_name="us-east-1", **KEYS)


def storage_options(endpoint):
    return {**KEYS, "aws_region": "us-east-1", "aws_endpoint": endpoint, "allow_http": "true"}


def new_bucket(endpoint):
    """The URI of an empty bucket."""
    name = f"bucket-{uuid.uuid4().hex[:12]}"
    client(endpoint).create_bucket(Bucket=name)
    return f"s3://{name}"


def upload(endpoint, folder, uri):
    """Copy a local table, file by file."""
    bucket, _, prefix = uri.removeprefix("s3://").partition("/")
    s3 = client(endpoint)
    for file in filter(Path.is_file, folder.rglob("*")):
        s3.upload_file(str(file), bucket, f"{prefix}/{file.relative_to(folder)}")
    return uri


@contextlib.contextmanager
def delayed(endpoint, seconds):
    """Yields the endpoint of a proxy that holds each request back for `seconds`.

    It has a process of its own, since Lance holds the GIL during some requests.
    """
    with socket.create_server((HOST, 0), backlog=1024) as listener:
        arguments = (listener, int(endpoint.rpartition(":")[2]), seconds)
        proxy = multiprocessing.get_context("spawn").Process(target=_accept, args=arguments)
        proxy.start()
        try:
            yield f"http://{HOST}:{listener.getsockname()[1]}"
        finally:
            proxy.kill()
            proxy.join()


def _accept(listener, port, seconds):
    while True:
        threading.Thread(target=_relay, args=(listener.accept()[0], port, seconds)).start()


def _relay(caller, port, seconds):
    """HTTP/1.1 takes turns, so the first bytes after a reply start a request: nothing is parsed."""
    answered = threading.Event()
    answered.set()

    def hold_back():
        if answered.is_set():
            answered.clear()
            time.sleep(seconds)

    with caller, socket.create_connection((HOST, port)) as server:
        replies = threading.Thread(target=_pump, args=(server, caller, answered.set))
        replies.start()
        _pump(caller, server, hold_back)
        replies.join()


def _pump(source, sink, on_bytes):
    """The bytes stay in the kernel, so that large replies cost the proxy little."""
    sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    out_of_pipe, into_pipe = os.pipe()
    fcntl.fcntl(into_pipe, fcntl.F_SETPIPE_SZ, _CHUNK_BYTES)
    with contextlib.suppress(OSError):
        while count := os.splice(source.fileno(), into_pipe, _CHUNK_BYTES):
            on_bytes()
            while count:
                count -= os.splice(out_of_pipe, sink.fileno(), count)
    with contextlib.suppress(OSError):
        sink.shutdown(socket.SHUT_RDWR)
    os.close(out_of_pipe)
    os.close(into_pipe)


def _free_port():
    with socket.create_server((HOST, 0)) as free:
        return free.getsockname()[1]


@tenacity.retry(wait=tenacity.wait_fixed(0.1), stop=tenacity.stop_after_delay(120), reraise=True)
def _wait_for(host, port):
    socket.create_connection((host, port)).close()


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--delay-ms", type=float, default=0, help="added to each request")
    delay = parser.parse_args().delay_ms / 1000
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt), contextlib.ExitStack() as stack:
        endpoint = stack.enter_context(running())
        uri = new_bucket(endpoint)
        if delay:
            endpoint = stack.enter_context(delayed(endpoint, delay))
        print(json.dumps({"uri": uri, "storage_options": storage_options(endpoint)}), flush=True)
        threading.Event().wait()


if __name__ == "__main__":
    main()
