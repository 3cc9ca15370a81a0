"""Sentence embeddings from all-MiniLM-L6-v2, by ONNX Runtime. prepare.sh fetches both into this folder."""

import os
import sys
from pathlib import Path

HERE = Path(__file__).parent
os.environ["OPENBLAS_NUM_THREADS"] = "1"
sys.path.append(str(HERE / "packages" / "{}.{}".format(*sys.version_info)))

import numpy as np  # noqa: E402
import onnxruntime  # noqa: E402
import triton_python_backend_utils as pb  # noqa: E402

INPUTS = ("input_ids", "attention_mask", "token_type_ids")


class TritonPythonModel:
    def initialize(self, args):
        options = onnxruntime.SessionOptions()
        # One core for each instance.
        options.intra_op_num_threads = 1
        self.session = onnxruntime.InferenceSession(HERE / "model.onnx", options, providers=["CPUExecutionProvider"])

    def execute(self, requests):
        # Triton batches only requests of one length.
        inputs = {name: [pb.get_input_tensor_by_name(r, name).as_numpy() for r in requests] for name in INPUTS}
        batch = {name: np.concatenate(parts) for name, parts in inputs.items()}
        (tokens,) = self.session.run(["last_hidden_state"], batch)
        sums = (tokens * batch["attention_mask"][..., None].astype(np.float32)).sum(axis=1)
        embeddings = sums / np.maximum(np.linalg.norm(sums, axis=1, keepdims=True), 1e-12)
        ends = np.cumsum([len(rows) for rows in inputs["input_ids"]])
        return [pb.InferenceResponse([pb.Tensor("embedding", rows)]) for rows in np.split(embeddings, ends[:-1])]
