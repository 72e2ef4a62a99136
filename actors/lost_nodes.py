"""Ends this process's connections to nodes that Ray has given up.

Ray runs a task again only when the connection to its worker breaks. A node that loses its power or
its network closes none, and gRPC's keepalive then takes seven minutes, in which the job stands
still. Ray has no call to shorten that for a running process.
"""

import os
import socket
import stat
from collections.abc import Collection
from contextlib import suppress

import ray

_IPV4_IN_IPV6 = "::ffff:"
# Under a default timeout, Python would otherwise make another's blocking socket non-blocking.
_KEEPING_FLAGS = socket.SOCK_STREAM | getattr(socket, "SOCK_NONBLOCK", 0)


def disconnect_from(node_ids: Collection[str]) -> None:
    """Disconnect from those of these nodes that are dead, and share no address with a live one."""
    nodes = ray.nodes()
    lost = {node["NodeManagerAddress"] for node in nodes if node["NodeID"] in node_ids}
    shut_down_connections(lost - {node["NodeManagerAddress"] for node in nodes if node["Alive"]})


def shut_down_connections(addresses: Collection[str]) -> None:
    """Shut down each connection to these IP addresses. Its owner reads the end, and closes it."""
    for descriptor in map(int, os.listdir("/dev/fd") if addresses else ()):
        with suppress(OSError):  # it was closed meanwhile, or is not connected
            if stat.S_ISSOCK(os.fstat(descriptor).st_mode):
                # A duplicate cannot turn into another socket between the two calls.
                with socket.fromfd(descriptor, socket.AF_INET6, _KEEPING_FLAGS) as duplicate:
                    peer = duplicate.getpeername()
                    host = peer[0] if isinstance(peer, tuple) else None
                    if isinstance(host, str) and host.removeprefix(_IPV4_IN_IPV6) in addresses:
                        duplicate.shutdown(socket.SHUT_RDWR)
