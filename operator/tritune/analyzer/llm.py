"""`model_type: LLM`, and genai-perf's flags."""

import math
from typing import Any

from tritune.analyzer import keys
from tritune.analyzer.node import Node
from tritune.api.llm import MOST_TOKENS

_ENGINES = {"vllm": "vLLM", "tensorrtllm": "TensorRTLLM", "trtllm": "TensorRTLLM"}
_INPUT_TOKENS = 550
"""genai-perf's default."""


def settings(own: Node, shared: Node) -> dict[str, Any]:
    """A model's `llm`, from its own genai_perf_flags or else the file's."""
    flags = (own or shared).flags().section(keys.GENAI)
    flags["service-kind"].choice("triton")
    if flags["streaming"].value is not None and not flags["streaming"].switch():
        flags["streaming"].warn("answers are streamed all the same, since only that shows the time of each token")
    found = {
        "engine": _ENGINES.get(flags["backend"].choice(*_ENGINES) or ""),
        "inputTokens": _range(flags["input-tokens-mean"], flags["input-tokens-stddev"], _INPUT_TOKENS),
        "outputTokens": _range(flags["expected-output-tokens"], flags.holding(None), None),
    }
    return {name: value for name, value in found.items() if value}


def _range(mean: Node, deviation: Node, default: int | None) -> dict[str, int] | None:
    """An even spread with the same mean and standard deviation."""
    if (middle := mean.integer(1, MOST_TOKENS // 2) or default) is None:
        return None
    reach = min(round(math.sqrt(3) * (deviation.number(0, MOST_TOKENS) or 0)), middle - 1)
    return {"min": middle - reach, "max": middle + reach}
