"""A Ray cluster of several nodes on this machine. Call `loopback.confine` first."""

import contextlib
import socket
import time
from pathlib import Path

STORE_BYTES = 100 << 20
# Lost nodes are noticed, and metrics published, within a second or so.
_QUICK = {
    "health_check_period_ms": 300,
    "health_check_initial_delay_ms": 0,
    "metrics_report_interval_ms": 500,
}


def free_port():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        return unused.getsockname()[1]


@contextlib.contextmanager
def head_without_cpus(takes_jobs=False):
    """Yields a `ray.cluster_utils.Cluster` that has no workers yet."""
    from ray.cluster_utils import Cluster

    head = {
        "num_cpus": 0,
        "object_store_memory": STORE_BYTES,
        "include_dashboard": takes_jobs,
        "dashboard_host": "127.0.0.1",
        "dashboard_port": free_port(),
        "dashboard_agent_listen_port": free_port(),
        "metrics_export_port": free_port(),
        "_system_config": _QUICK,
    }
    cluster = Cluster(initialize_head=True, head_node_args=head)
    try:
        yield cluster
    finally:
        # Asking each process to end takes seconds.
        for node in [*cluster.worker_nodes, cluster.head_node]:
            node.kill_all_processes(check_alive=False, allow_graceful=False, wait=True)
        cluster.shutdown()


@contextlib.contextmanager
def connected(cluster):
    import ray

    ray.init(address=cluster.address, logging_level="ERROR", log_to_driver=False)
    try:
        yield
    finally:
        ray.shutdown()


def add_worker(cluster, cpus=1, **options):
    """From the main thread only: Ray ties a node's life to the thread that added it."""
    return cluster.add_node(num_cpus=cpus, object_store_memory=STORE_BYTES, **options)


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return found


def _as_an_autoscaler_sees(cluster):
    from ray._raylet import GcsClient
    from ray.autoscaler.v2.sdk import get_cluster_resource_state

    return get_cluster_resource_state(GcsClient(cluster.address))


def queued_cpus(cluster):
    requests = _as_an_autoscaler_sees(cluster).pending_resource_requests
    return sum(each.count * each.request.resources_bundle.get("CPU", 0) for each in requests)


def workers_are_idle(cluster):
    """Whether an autoscaler could take them away: they have no task, actor or object."""
    from ray.core.generated.autoscaler_pb2 import NodeStatus

    states = {n.node_id.hex(): n.status for n in _as_an_autoscaler_sees(cluster).node_states}
    return all(states[node.node_id] == NodeStatus.IDLE for node in cluster.worker_nodes)


def actors():
    """The class and node of each live actor."""
    from ray._private import state

    alive = state.actors(actor_state_name="ALIVE").values()
    return sorted((actor["ActorClassName"], actor["Address"]["NodeID"]) for actor in alive)


def records():
    """Ray's logs, its actors' names, and what it keeps about jobs."""
    import ray

    logs = Path(ray._private.worker._global_node.get_logs_dir_path())
    texts = [file.read_text(errors="replace") for file in logs.rglob("*") if file.is_file()]
    return [*texts, ray.util.list_named_actors(all_namespaces=True), ray._private.state.jobs()]
