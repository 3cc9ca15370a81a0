"""30 ms a call and 2 ms an item."""

import time

import triton_python_backend_utils as pb


class TritonPythonModel:
    def execute(self, requests):
        xs = [pb.get_input_tensor_by_name(request, "x").as_numpy() for request in requests]
        time.sleep(0.030 + 0.002 * sum(len(x) for x in xs))
        return [pb.InferenceResponse([pb.Tensor("y", x)]) for x in xs]
