"""Postings as Python sets, read and written with struct and pyroaring alone."""

import struct

from pyroaring import BitMap


def dump(ids, runs=False):
    pieces = {}
    for id_ in ids:
        pieces.setdefault(id_ >> 32, []).append(id_ & 0xFFFFFFFF)
    out = struct.pack("<I", len(pieces))
    for high in sorted(pieces):
        serialized = BitMap(pieces[high], optimize=runs).serialize()
        out += struct.pack("<II", high, len(serialized)) + serialized
    return out


def load(posting):
    """Also checks what Lance takes on trust: pieces ascend, and none is empty."""
    ids, at, highs = set(), 4, []
    for _ in range(*struct.unpack_from("<I", posting)):
        high, size = struct.unpack_from("<II", posting, at)
        lows = BitMap.deserialize(posting[at + 8 : at + 8 + size])
        assert lows
        assert len(lows.serialize()) == size
        ids.update(high << 32 | low for low in lows)
        highs.append(high)
        at += 8 + size
    assert at == len(posting)
    assert highs == sorted(set(highs))
    return ids
