"""Seeded damage to bytes. RAYLANCE_FUZZ_SEEDS=50 runs each fuzz test with that many seeds."""

import os
import random

import pytest

SEEDS = range(int(os.environ.get("RAYLANCE_FUZZ_SEEDS", "1")))


def seeded(test):
    return pytest.mark.parametrize("rng", list(map(random.Random, SEEDS)), ids=map(str, SEEDS))(
        test
    )


def flipped(content, rng, within=None):
    """With one bit or one whole byte changed, at one of the positions `within`."""
    changed, at = bytearray(content), rng.choice(within or range(len(content)))
    changed[at] ^= rng.choice([1 << rng.randrange(8), rng.randrange(1, 256)])
    return bytes(changed)


def damaged(content, rng):
    """Cut short one time in four, and else flipped."""
    is_cut = rng.random() < 0.25
    return content[: rng.randrange(len(content))] if is_cut else flipped(content, rng)
