"""Connections to a node that fell silent. scripts/stress/hosts.py cuts off a real one."""

import socket
from contextlib import ExitStack

import pytest
import ray

from raylance.actors.ray_engine import RayEngine
from raylance.runtime.engine import TaskSettings

LOST, LIVE = "127.0.0.2", "127.0.0.3"


@pytest.fixture
def connect():
    with ExitStack() as stack:

        def connect(host, spelling="{}"):
            server = stack.enter_context(socket.create_server((host, 0)))
            address = spelling.format(host), server.getsockname()[1]
            return stack.enter_context(socket.create_connection(address))

        yield connect


def is_open(connection):
    try:
        return connection.recv(1, socket.MSG_DONTWAIT) != b""
    except BlockingIOError:
        return True


@pytest.mark.parametrize("spelling", ["{}", "::ffff:{}"], ids=["IPv4", "as gRPC connects"])
def test_a_job_disconnects_from_a_lost_node_and_from_no_other(monkeypatch, connect, spelling):
    nodes = [
        {"NodeID": str(id_), "NodeManagerAddress": host, "Alive": True, "Resources": {"CPU": 1}}
        for id_, host in enumerate([LOST, LIVE, LIVE])
    ]
    monkeypatch.setattr(ray, "nodes", lambda: nodes)
    monkeypatch.setattr("raylance.actors.ray_engine._REFRESH_SECONDS", 0)
    engine, connections = RayEngine(TaskSettings()), [connect(h, spelling) for h in (LOST, LIVE)]
    engine._check_cluster()
    assert list(map(is_open, connections)) == [True, True]
    nodes[0]["Alive"] = nodes[1]["Alive"] = False
    engine._check_cluster()
    assert list(map(is_open, connections)) == [False, True]
