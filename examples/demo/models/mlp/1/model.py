"""A multilayer perceptron with 68 MB of weights. One pass over them serves a whole batch, so batching pays."""

import os
from itertools import pairwise

# One core for each instance. OpenBLAS reads this when NumPy is imported.
os.environ["OPENBLAS_NUM_THREADS"] = "1"

import numpy as np
import triton_python_backend_utils as pb

WIDTHS = (64, *[2048] * 5, 10)


class TritonPythonModel:
    def initialize(self, args):
        random = np.random.default_rng(0)
        self.layers = [
            (random.random((outputs, inputs), dtype=np.float32) - 0.5) * (24 / inputs) ** 0.5
            for inputs, outputs in pairwise(WIDTHS)
        ]

    def execute(self, requests):
        inputs = [pb.get_input_tensor_by_name(request, "features").as_numpy() for request in requests]
        values = np.concatenate(inputs).T
        for weights in self.layers[:-1]:
            values = np.maximum(weights @ values, 0)
        scores = np.ascontiguousarray((self.layers[-1] @ values).T)
        ends = np.cumsum([len(rows) for rows in inputs])
        return [pb.InferenceResponse([pb.Tensor("scores", rows)]) for rows in np.split(scores, ends[:-1])]
