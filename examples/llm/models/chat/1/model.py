"""Sleeps like an engine with continuous batching, behind the vLLM backend's tensors. A word is a token.

A step takes step_ms + sequence_ms x running sequences + prefill_token_ms x prompt tokens read in it.
With SLEEPING_LLM_RECORD set to a file, each request's arrival and token times are added to it.
"""

import json
import os
import queue
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import triton_python_backend_utils as pb

FINAL = pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL
COUNTS = ("num_input_tokens", "num_output_tokens")


def scalar(request, name, default=None):
    tensor = pb.get_input_tensor_by_name(request, name)
    return default if tensor is None else tensor.as_numpy()[0]


class TritonPythonModel:
    def initialize(self, args):
        self.keys = SimpleNamespace(**json.loads(Path(pb.get_model_dir(), "model.json").read_text()))
        if self.keys.max_num_batched_tokens < self.keys.max_num_seqs:
            raise ValueError("max_num_batched_tokens must be greater than or equal to max_num_seqs")
        self.waiting, self.stopping = queue.SimpleQueue(), threading.Event()
        self.engine = threading.Thread(target=self.run)
        self.engine.start()

    def execute(self, requests):
        for request in requests:
            prompt, sender = scalar(request, "text_input").decode(), request.get_response_sender()
            size, longest = len(prompt.split()), self.keys.max_model_len
            if size >= longest:
                error = pb.TritonError(f"The prompt of {size} tokens is longer than the maximum model length {longest}")
                sender.send(pb.InferenceResponse(error=error), FINAL)
                continue
            wanted = json.loads(scalar(request, "sampling_parameters", "{}")).get("max_tokens", 16)
            sequence = SimpleNamespace(sender=sender, prompt=prompt, arrived=time.time(), times=[])
            sequence.size = sequence.unread = size
            sequence.wanted, sequence.streams = min(wanted, longest - size), scalar(request, "stream", False)
            sequence.counts = [name for name in COUNTS if scalar(request, f"return_{name}")]
            self.waiting.put(sequence)

    def run(self):
        keys, running, clock = self.keys, [], time.time()
        while not self.stopping.is_set():
            # Each sequence that is answering takes one token of the step's budget. Prompts share the rest.
            budget = keys.max_num_batched_tokens - sum(not sequence.unread for sequence in running)
            while len(running) < keys.max_num_seqs and not self.waiting.empty():
                running.append(self.waiting.get())
            if not running:
                time.sleep(0.001)
                clock = time.time()
                continue
            read = 0
            for sequence in running:
                chunk = min(sequence.unread, budget - read)
                sequence.unread -= chunk
                read += chunk
            step_ms = keys.step_ms + keys.sequence_ms * len(running) + keys.prefill_token_ms * read
            # Sleeping to a deadline keeps the cost of sending out of the step's time.
            clock = max(clock + step_ms / 1000, time.time())
            time.sleep(max(0, clock - time.time()))
            running = [sequence for sequence in running if sequence.unread or not self.answer(sequence)]

    def answer(self, sequence):
        """Gives it one token, and says whether it has ended."""
        sequence.times.append(time.time())
        done, count = len(sequence.times) >= sequence.wanted, 1 if sequence.streams else len(sequence.times)
        if sequence.streams or done:
            values = dict(zip(COUNTS, (sequence.size, count), strict=True))
            tensors = [pb.Tensor(name, np.array([values[name]], np.uint32)) for name in sequence.counts]
            tensors.append(pb.Tensor("text_output", np.array([" the" * count], object)))
            sequence.sender.send(pb.InferenceResponse(tensors), FINAL if done else 0)
        if done and (path := os.environ.get("SLEEPING_LLM_RECORD")):
            with Path(path).open("a") as file:
                print(json.dumps({key: getattr(sequence, key) for key in ("prompt", "arrived", "times")}), file=file)
        return done

    def finalize(self):
        self.stopping.set()
        self.engine.join()
