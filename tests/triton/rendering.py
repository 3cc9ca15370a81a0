"""Builds input plans, and reads back what they render to."""

import base64
import json

import numpy as np
import pytest
from tritonclient.utils import deserialize_bytes_tensor, triton_to_np_dtype

from tritune.api.reasons import Failure
from tritune.triton.inputs.plan import InputPlan, Tensor
from tritune.triton.inputs.render import render


def tensor(datatype, *dims, name="x", **fields):
    return Tensor(name=name, datatype=datatype, dims=dims, **fields)


def plan(*tensors, batched=True, **fields):
    return InputPlan(model="m", field="spec.models[0]", tensors=tensors, batched=batched, **fields)


def rendered(given, folder):
    render(given, folder / ".rendered.json", folder)
    return json.loads((folder / ".rendered.json").read_text())["data"]


def problem(given, folder):
    with pytest.raises(Failure) as raised:
        rendered(given, folder)
    assert raised.value.reason == "InvalidInput"
    return raised.value.message


def arrays(steps, datatype, name="x"):
    flat = (np.frombuffer(base64.b64decode(step[name].get("b64", "")), triton_to_np_dtype(datatype)) for step in steps)
    return [array.reshape(step[name]["shape"]).tolist() for array, step in zip(flat, steps, strict=True)]


def strings(steps, name="x"):
    return [deserialize_bytes_tensor(base64.b64decode(step[name]["b64"])).tolist() for step in steps]
