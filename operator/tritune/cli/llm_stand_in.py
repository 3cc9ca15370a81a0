"""What `tritune validate` takes for an LLM, which it cannot load."""

from collections.abc import Iterable
from pathlib import Path

from google.protobuf import text_format

from tritune.api.spec import Model
from tritune.triton.config import ModelConfig
from tritune.triton.llm import engines, folder

_AS_THE_VLLM_BACKEND_COMPLETES_IT = """
max_batch_size: 0
model_transaction_policy { decoupled: true }
input [
  { name: "text_input" data_type: TYPE_STRING dims: [1] },
  { name: "stream" data_type: TYPE_BOOL dims: [1] optional: true },
  { name: "sampling_parameters" data_type: TYPE_STRING dims: [1] optional: true }
]
"""


def complete(config: ModelConfig) -> None:
    text_format.Merge(_AS_THE_VLLM_BACKEND_COMPLETES_IT, config)


def folders(model: Model, names: Iterable[str], repository: Path | None) -> dict[str, folder.ModelFolder]:
    """With only the engines' files. Without the repository, that is an empty one. Raises OSError."""
    own = [each.file for each in engines.WITH_FILES if model.llm and model.llm.engine in (None, each.name)]
    if repository is None:
        return {model.name: folder.ModelFolder({f"1/{own[0]}": b"{}"})}
    return {
        name: folder.read(repository / name, (path for file in own for path in (repository / name).glob(f"*/{file}")))
        for name in names
    }
