"""DINOv2 ViT-L/14 at 560 px with an H100's times, and 3.8 MB a request.

A batch takes 2 ms, which instances overlap, and 3.3 ms a row on a device that they share. Each instance plans each
batch size when it first sees it, for 70 ms.
"""

import fcntl
import os
import time

import numpy as np
import triton_python_backend_utils as pb


class TritonPythonModel:
    def initialize(self, args):
        self.planned, self.device = set(), os.open(__file__, os.O_RDONLY)

    def execute(self, requests):
        sizes = [int(pb.get_input_tensor_by_name(request, "x").shape()[0]) for request in requests]
        rows = sum(sizes)
        time.sleep(2 / 1000 + (0 if rows in self.planned else 0.070))
        self.planned.add(rows)
        fcntl.flock(self.device, fcntl.LOCK_EX)
        time.sleep(3.3 / 1000 * rows)
        fcntl.flock(self.device, fcntl.LOCK_UN)
        return [pb.InferenceResponse([pb.Tensor("y", np.ones((size, 16), np.float32))]) for size in sizes]
