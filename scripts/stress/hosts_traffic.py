"""Counts what the hosts of `hosts_network.py` send each other: bytes, and marked values."""

import re
import select
import socket
import struct
import threading
from collections import Counter
from concurrent.futures import Future

from hosts_network import ADDRESSES, HOSTS

# From Linux's headers. Python has no names for these.
_IPV4, _SOL_PACKET, _STATISTICS, _IGNORE_OUTGOING, _FORCE_BUFFER = 0x0800, 263, 6, 23, 33
_ALL_PROTOCOLS, _PROTOCOL, _DESTINATION = 3, slice(12, 14), slice(30, 34)
_BUFFER_BYTES = 512 << 20
_NAMES = {socket.inet_aton(address): name for name, address in ADDRESSES.items()}


class Traffic:
    """Sees each packet where it leaves its host, headers and repeats included."""

    def __init__(self, marks):
        self._marks, self._counts, self._lock = marks, Counter(), threading.Lock()
        self._links = {_listen_to(host): host for host in HOSTS}
        self._trigger = None
        threading.Thread(target=self._watch, daemon=True).start()

    def take(self):
        """The counts since the last call, by (sender, receiver, "bytes" or a mark's name)."""
        for link, host in self._links.items():
            _, missed = struct.unpack("II", link.getsockopt(_SOL_PACKET, _STATISTICS, 8))
            assert not missed, f"{missed:,} packets of {host} were not counted"
        with self._lock:
            counts, self._counts = self._counts, Counter()
        return counts

    def when_sent(self, senders, pattern, action):
        """Call `action(sender)` at the first packet that matches. The future gives the sender."""
        self._trigger = senders, re.compile(pattern), action, (sender := Future())
        return sender

    def _watch(self):
        while True:
            for link in select.select(self._links, [], [])[0]:
                self._count(self._links[link], link.recv(1 << 17))

    def _count(self, sender, packet):
        receiver = _NAMES.get(packet[_DESTINATION])
        if int.from_bytes(packet[_PROTOCOL]) != _IPV4 or not receiver:
            return
        with self._lock:
            self._counts[sender, receiver, "bytes"] += len(packet)
            for name, mark in self._marks.items():
                self._counts[sender, receiver, name] += packet.count(mark)
        if self._trigger:
            senders, pattern, action, outcome = self._trigger
            if sender in senders and pattern.search(packet):
                self._trigger = None
                action(sender)
                outcome.set_result(sender)


def between(counts, some, others, what="bytes"):
    """The count in both directions between two groups of hosts."""
    pairs = {pair for a in some for b in others for pair in ((a, b), (b, a))}
    return sum(counts[*pair, what] for pair in pairs)


def _listen_to(host):
    link = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, 0)
    link.setsockopt(socket.SOL_SOCKET, _FORCE_BUFFER, _BUFFER_BYTES)
    link.setsockopt(_SOL_PACKET, _IGNORE_OUTGOING, 1)
    link.bind((host, _ALL_PROTOCOLS))
    return link
