"""Ordering requests so that a short measurement meets the same mix as a long one."""

import math
import random
from collections.abc import Sequence

BLOCK = 100
"""Each run of this many requests holds every percentile of the sizes."""


def representative(sizes: Sequence[int], seed: object, *, at_least: int = 1) -> list[int]:
    """Places in `sizes`, each equally often. Inside a block the order is random, so large requests meet by chance."""
    rng, ranked = random.Random(str(seed)), sorted(range(len(sizes)), key=sizes.__getitem__)
    blocks, order = math.ceil(len(sizes) / BLOCK), list[int]()
    while sizes and len(order) < at_least:
        for start in rng.sample(range(blocks), blocks):
            block = ranked[start::blocks]
            order += rng.sample(block, len(block))
    return order
