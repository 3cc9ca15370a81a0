"""What is known of continuous batching, as a formula with three parameters.

A step gives each running sequence one token, and reads prompts with what is left of its token budget. It takes
a + b x sequences + p x prompt tokens. The KV cache is a ceiling on the sequences, and Little's law does the rest.
"""

from typing import NamedTuple

import numpy as np

from tritune.api.metrics import FIRST_TOKEN, INTER_TOKEN, LATENCIES, Metric
from tritune.search.surrogate.features import Array

# How far into its tail each of the mean, p50, p90, p95 and p99 lies.
_TAIL = (0, 0, 0.55, 0.7, 1)
PREEMPTION_LOSS, PREEMPTION_TAIL = 0.05, 0.4
"""What it costs the throughput and the inter-token tail to admit twice the sequences that the cache holds."""


class Lengths(NamedTuple):
    """Mean tokens of a request."""

    inputs: float
    outputs: float


class Setting(NamedTuple):
    """Configs under loads, as arrays that broadcast."""

    concurrency: Array
    sequences: Array
    token_budget: Array
    cache: Array
    """The sequences that the KV cache holds."""

    @property
    def slots(self) -> Array:
        return np.asarray(np.minimum(np.minimum(self.concurrency, self.sequences), self.cache))

    @property
    def crowding(self) -> Array:
        """From 0, where the cache holds all that are admitted, to 1."""
        return np.asarray(np.log2(np.clip(np.minimum(self.concurrency, self.sequences) / self.cache, 1, 2)))


def predict(step_ms: Array, at: Setting, lengths: Lengths) -> dict[Metric, Array]:
    """`step_ms` holds a, b and p."""
    fixed, per_sequence, per_prompt_token = step_ms
    inputs, decodes, slots = lengths.inputs, max(lengths.outputs - 1, 1), at.slots
    room = np.maximum(at.token_budget - slots, at.token_budget / 8)
    chunks = np.maximum(inputs / room, 1)
    # A slot stands idle for a step before the next request fills it, unless one is waiting.
    idle = np.clip(1 - (at.concurrency - slots), 0, 1) * (slots > 1)
    decoding = np.minimum(slots * decodes / (decodes + chunks + idle), at.token_budget / (1 + inputs / decodes))
    starts = decoding / decodes
    bare = fixed + per_sequence * np.maximum(decoding, 1)
    per_ms = starts / (bare + per_prompt_token * starts * inputs) * (1 - PREEMPTION_LOSS * at.crowding)
    # A request's tokens wait for the prompts of others, and not for its own.
    others = starts * (1 - 1 / slots)
    pace = bare + per_prompt_token * others * inputs
    full_step = bare + per_prompt_token * np.minimum(room, 2 * inputs) * (slots > 1)
    chance = 2 * per_prompt_token * inputs * np.sqrt(others / decodes)
    pace_tail = np.maximum(np.minimum(pace + chance, np.maximum(full_step, pace)), pace)
    pace_tail = pace_tail * (1 + PREEMPTION_TAIL * at.crowding)
    latency = at.concurrency / per_ms
    prefill = chunks * bare + per_prompt_token * inputs
    first = np.maximum(latency - decodes * pace, prefill)
    first_tail = 1.15 * first + prefill * (0.5 + 3 * others * inputs / room + (slots > 1))
    return {
        Metric.THROUGHPUT: 1000 * per_ms,
        Metric.GOODPUT: 1000 * per_ms,
        Metric.TOKEN_THROUGHPUT: 1000 * per_ms * lengths.outputs,
        Metric.TOKEN_GAP_P99: pace + (full_step - pace) * np.minimum(100 * others * chunks, 1),
        **{metric: pace + share * (pace_tail - pace) for metric, share in zip(INTER_TOKEN, _TAIL, strict=True)},
        **{metric: first + share * (first_tail - first) for metric, share in zip(FIRST_TOKEN, _TAIL, strict=True)},
        **{metric: latency + share * decodes * pace / 2 for metric, share in zip(LATENCIES, _TAIL, strict=False)},
    }
