"""The engines' keys, from each engine's source."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from tritune.api.llm import EngineName
from tritune.api.results import ENGINE_PREFIX
from tritune.search.problem import Role
from tritune.triton.fields import PARAMETER_PREFIX


@dataclass(frozen=True)
class Engine:
    name: EngineName
    file: str | None
    """In the version's folder. Without one, its keys are the config's `parameters`."""
    roles: Mapping[Role, tuple[str, float]]
    """The keys that the search has a model for, each with the engine's default."""
    switches: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """Further keys of the default space. The first value of each is the engine's default."""
    same_answers: tuple[str, ...] = ()
    """Further keys that change no answer, beyond rounding."""
    length_limits: tuple[str, ...] = ()
    """A lower value refuses or cuts short the longest requests."""
    chunking: tuple[str, bool] | None = None
    """The key that lets a prompt take several steps, and its default. Without it, a prompt must fit the budget."""

    def path(self, key: str) -> str:
        """As a candidate's settings name it."""
        return (ENGINE_PREFIX if self.file else PARAMETER_PREFIX) + key

    def keeps_answers(self, key: str) -> bool:
        return key in (*(name for name, _ in self.roles.values()), *self.switches, *self.same_answers)


VLLM = Engine(
    "vLLM",
    "model.json",
    # On a GPU of 70 GiB or more, but for the A100, its defaults are 1024 and 8192 or more.
    {
        "Sequences": ("max_num_seqs", 256),
        "Tokens": ("max_num_batched_tokens", 2048),
        "Memory": ("gpu_memory_utilization", 0.92),
    },
    same_answers=(
        *("enforce_eager", "enable_chunked_prefill", "enable_prefix_caching", "async_scheduling", "max_model_len"),
        *("tensor_parallel_size", "pipeline_parallel_size", "block_size", "kv_cache_memory_bytes"),
    ),
    length_limits=("max_model_len",),
    chunking=("enable_chunked_prefill", True),
)
TENSORRT_LLM_API = Engine(
    "TensorRTLLM",
    "model.yaml",
    {
        "Sequences": ("max_batch_size", 2048),
        "Tokens": ("max_num_tokens", 8192),
        "Memory": ("kv_cache_config.free_gpu_memory_fraction", 0.9),
    },
    same_answers=(
        *("enable_chunked_prefill", "kv_cache_config.enable_block_reuse", "max_seq_len", "max_input_len"),
        *("tensor_parallel_size", "pipeline_parallel_size"),
    ),
    length_limits=("max_seq_len", "max_input_len"),
    chunking=("enable_chunked_prefill", False),
)
# Its batch size and token budget were fixed when it was built.
TENSORRT_LLM_BUILT = Engine(
    "TensorRTLLM",
    None,
    {"Memory": ("kv_cache_free_gpu_mem_fraction", 0.9)},
    switches={"batch_scheduler_policy": ("guaranteed_no_evict", "max_utilization")},
    same_answers=("enable_chunked_context", "enable_kv_cache_reuse", "max_tokens_in_paged_kv_cache"),
)
WITH_FILES = (VLLM, TENSORRT_LLM_API)
