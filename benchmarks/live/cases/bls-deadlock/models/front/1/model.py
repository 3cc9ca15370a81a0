"""10 ms, and then a call to `back`."""

import time

import triton_python_backend_utils as pb


class TritonPythonModel:
    def execute(self, requests):
        responses = []
        for request in requests:
            time.sleep(0.01)
            x = pb.get_input_tensor_by_name(request, "x")
            answer = pb.InferenceRequest(model_name="back", requested_output_names=["y"], inputs=[x]).exec()
            responses.append(pb.InferenceResponse(answer.output_tensors()))
        return responses
