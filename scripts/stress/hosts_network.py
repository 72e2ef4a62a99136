"""Hosts on one machine: a network namespace and a private /tmp for each, on a bridge.

The bridge lies in this process's own namespace, which has no route out. The process also has its
own process and mount namespaces, so the kernel removes everything when it ends, however it ends.
"""

import contextlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

HOSTS = ("head", "worker1", "worker2", "s3")
ADDRESSES = {name: f"192.0.2.{n}" for n, name in enumerate(("client", *HOSTS), 1)}
"""The client is this process. The range is the one that is reserved for examples."""
_PACKAGES = {"ip": "iproute2", "nft": "nftables", "vde_switch": "vde-switch"}
_PACKAGES |= {"wirefilter": "vde-wirefilter", "setpriv": "util-linux", "unshare": "util-linux"}
_PRIVATE_FOLDERS = ("/tmp", "/var/tmp", "/dev/shm")
_MOUNT_PRIVATE = "".join(f"mount -t tmpfs none {folder} && " for folder in _PRIVATE_FOLDERS)
_OUTER_NAMESPACE = "RAYLANCE_HOSTS_OUTER_NAMESPACE"


def isolate():
    """Run this program again in namespaces of its own. It returns only there."""
    namespace = os.readlink("/proc/self/ns/net")
    if os.environ.pop(_OUTER_NAMESPACE, namespace) != namespace:
        return
    if lacking := {package for tool, package in _PACKAGES.items() if not shutil.which(tool)}:
        sys.exit(f"Tools are missing: apt-get install {' '.join(sorted(lacking))}")
    if os.geteuid():
        sys.exit("Only root can make network namespaces.")
    for path in (Path(__file__).resolve(), Path(sys.prefix).resolve()):
        if any(map(path.is_relative_to, _PRIVATE_FOLDERS)):
            sys.exit(f"The hosts would not see {path}, since each has its own temporary folders.")
    unshare = "setpriv --pdeathsig KILL unshare --net --mount --pid --mount-proc --kill-child"
    # The shell is process 1, which reaps orphans.
    script = f'{_MOUNT_PRIVATE}mount -t tmpfs none /run && "$@"; exit $?'
    command = [*unshare.split(), "sh", "-c", script, "sh", *sys.orig_argv]
    sys.exit(subprocess.call(command, env=os.environ | {_OUTER_NAMESPACE: namespace}))


def connect_hosts():
    """Make the hosts. The bridge's end of each host's link has the host's name."""
    names = "".join(f"{address} {name}\n" for name, address in ADDRESSES.items())
    Path("/run/hosts").write_text(f"127.0.0.1 localhost\n{names}")
    _run(f"""
        mount --bind /run/hosts /etc/hosts
        ip link set lo up
        ip link add switch up type bridge
        ip address add {ADDRESSES["client"]}/24 dev switch
        nft add table bridge faults
        nft add chain bridge faults cut '{{ type filter hook forward priority 0; }}'
    """)
    for host in HOSTS:
        _run(f"""
            ip netns add {host}
            ip link add {host} up master switch type veth peer eth0 netns {host}
            ip -n {host} address add {ADDRESSES[host]}/24 dev eth0
            ip -n {host} link set eth0 up
            ip -n {host} link set lo up
        """)


def start_on(host, command, **options):
    """Boot a host with one program. When the returned process is killed, so are all of its."""
    unshare = "unshare --uts --mount --pid --mount-proc --kill-child"
    script = f'{_MOUNT_PRIVATE}hostname {host} && "$@"; exit $?'
    enter = ["nsenter", f"--net=/run/netns/{host}", *unshare.split(), "sh", "-c", script, "sh"]
    return subprocess.Popen([*enter, *command], stdin=subprocess.DEVNULL, **options)


def cut_off(host, peers=HOSTS):
    """Drop all packets between a host and these peers, silently, in place of any earlier cut."""
    one, others = ADDRESSES[host], ", ".join(ADDRESSES[peer] for peer in peers)
    rules = f"""
        flush chain bridge faults cut
        add rule bridge faults cut ip saddr {one} ip daddr {{ {others} }} drop
        add rule bridge faults cut ip daddr {one} ip saddr {{ {others} }} drop
    """
    subprocess.run(["nft", "-f", "-"], input=rules, text=True, check=True)


def reconnect():
    _run("nft flush chain bridge faults cut")


@contextlib.contextmanager
def delayed(milliseconds):
    """Delay each packet on each host's link, both ways. A round trip has four such delays.

    The links go through vde's wirefilter, since not every kernel has netem.
    """
    with contextlib.ExitStack() as stack:

        def start(*command):
            quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
            process = subprocess.Popen(command, stdin=subprocess.PIPE, **quiet)
            stack.enter_context(process)
            stack.callback(process.kill)

        for host in HOSTS:
            hub = f"/run/{host}-hub"
            stack.callback(
                _run, f"for n in side in out; do ip link del {host}-$n; done; rm -r {hub}"
            )
            _run(f"""
                ip link add {host}-side up type bridge
                for end in in out; do ip tuntap add {host}-$end mode tap; done
                ip link set {host}-in up txqueuelen 10000 master {host}-side
                ip link set {host}-out up txqueuelen 10000 master switch
            """)
            start("vde_switch", "--hub", "--tap", f"{host}-in", "--sock", hub)
            _run(f"timeout 60 sh -c 'until [ -S {hub}/ctl ]; do sleep 0.05; done'")
            start("wirefilter", "-v", f"{hub}:tap://{host}-out", "-d", f"{milliseconds:g}")
            _run(f"ip link set {host} master {host}-side")
            stack.callback(_run, f"ip link set {host} master switch")
        yield


def _run(script):
    subprocess.run(["sh", "-ec", script], check=True)
