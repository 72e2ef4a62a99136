"""A Ray cluster and the real S3 server on the hosts of `hosts_network.py`.

Run as a program, this is what one of those hosts boots.
"""

import json
import os
import secrets
import shlex
import socket
import subprocess
import sys
import threading
from pathlib import Path

import hosts_network
from hosts_network import ADDRESSES

import raylance
from raylance.cli import local_ray

sys.path += [str(Path(__file__).parents[2] / folder) for folder in ("scripts", "tests/support")]
import clusters
import s3_server

WORKERS = ("worker1", "worker2")
_DASHBOARD = f"http://{ADDRESSES['head']}:8265"
_PATIENCE_SECONDS = 300  # all hosts start at once, on one machine's cores
_TIMEOUTS = {
    "RAY_DASHBOARD_STARTUP_TIMEOUT_S": _PATIENCE_SECONDS,
    "RAY_DASHBOARD_SUBPROCESS_MODULE_WAIT_READY_TIMEOUT": _PATIENCE_SECONDS,
    "RAY_raylet_start_wait_time_s": _PATIENCE_SECONDS,
    "RAY_worker_register_timeout_seconds": _PATIENCE_SECONDS,
    "RAY_agent_register_timeout_ms": _PATIENCE_SECONDS * 1000,
    # The head gives a silent node up after about 10 s, but the node itself waits for the head.
    "RAY_health_check_period_ms": 500,
    "RAY_health_check_timeout_ms": 3000,
    "RAY_health_check_failure_threshold": 3,
    "RAY_gcs_rpc_server_reconnect_timeout_s": _PATIENCE_SECONDS,
}


class Cluster:
    """A head without CPUs, and two workers with one each. Only the jobs have the S3 keys."""

    def __init__(self):
        os.environ.update({name: str(value) for name, value in _TIMEOUTS.items()})
        os.environ.update(
            RAY_AUTH_MODE="token",
            RAY_AUTH_TOKEN=secrets.token_hex(),
            PATH=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            PYTHONPATH=str(Path(raylance.__file__).parents[1]),
        )
        for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
            del os.environ[name]
        self._hosts = {"s3": _boot("s3", stdout=subprocess.PIPE, text=True), "head": _boot("head")}
        self._hosts |= {worker: _boot(worker) for worker in WORKERS}

    def wait_until_up(self):
        from ray.job_submission import JobSubmissionClient

        self.endpoint = self._hosts["s3"].stdout.readline().strip()
        self.storage_options = s3_server.storage_options(self.endpoint)
        self._wait_for(lambda: _listens("head", 8265) and self.live_workers() == set(WORKERS))
        self._jobs = JobSubmissionClient(_DASHBOARD)

    def live_workers(self):
        from ray.util.state import list_nodes

        live = {node.node_ip for node in list_nodes(_DASHBOARD) if node.state == "ALIVE"}
        return {worker for worker in WORKERS if ADDRESSES[worker] in live}

    def restart_when_down(self, worker):
        """A node that was given up ends once it hears so. Start another in its place."""
        self._hosts.pop(worker).wait(_PATIENCE_SECONDS)
        self._hosts[worker] = _boot(worker)
        self._wait_for(lambda: worker in self.live_workers())

    def run(self, *command):
        """Run a raylance command as a Ray job, and return its result."""
        variables = {name.upper(): value for name, value in self.storage_options.items()}
        variables["AWS_ALLOW_HTTP"] = variables.pop("ALLOW_HTTP")
        job = self._jobs.submit_job(
            entrypoint=shlex.join(["raylance", *command, "--json"]),
            runtime_env={"env_vars": variables},
        )
        try:
            self._wait_for(lambda: self._jobs.get_job_status(job).is_terminal())
            assert self._jobs.get_job_status(job) == "SUCCEEDED", f"{command[0]} failed"
        except AssertionError as error:
            error.add_note(self._jobs.get_job_logs(job))
            raise
        log = self._jobs.get_job_logs(job)
        return json.JSONDecoder().raw_decode(log, log.index("\n{") + 1)[0]

    def _wait_for(self, condition):
        def holds():
            ended = [host for host, process in self._hosts.items() if process.poll() is not None]
            assert not ended, f"{ended[0]} is down"
            threading.Event().wait(0.3)  # each question costs the head's time
            return condition()

        clusters.eventually(holds, _PATIENCE_SECONDS)


def _boot(host, stdout=subprocess.DEVNULL, **options):
    return hosts_network.start_on(host, [sys.executable, __file__], stdout=stdout, **options)


def _listens(host, port):
    with socket.socket() as probe:
        return probe.connect_ex((ADDRESSES[host], port)) == 0


def _serve_s3():
    with s3_server.running(gateway=ADDRESSES["s3"]) as endpoint:
        print(endpoint, flush=True)
        threading.Event().wait()


def _serve_ray(host):
    local_ray.confine()
    del os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"]  # it would bind Ray to loopback
    head = ADDRESSES["head"]
    if host == "head":
        role = f"--head --port 6379 --num-cpus 0 --dashboard-host {head}"
    else:
        clusters.eventually(lambda: _listens("head", 6379), _PATIENCE_SECONDS)
        role = f"--address {head}:6379 --num-cpus 1"
    sizes = f"--object-store-memory {512 << 20} --memory {4 << 30}"
    start = f"ray start --block --node-ip-address {ADDRESSES[host]} {role} {sizes}"
    sys.exit(subprocess.call(start.split()))


if __name__ == "__main__":
    _serve_s3() if (name := socket.gethostname()) == "s3" else _serve_ray(name)
