"""Real checkpoints: from the hub, or their first layers from a folder on an offline machine."""

import json
import os
from pathlib import Path

import huggingface_hub
import ml_dtypes  # noqa: F401  (teaches NumPy, and so safetensors, bfloat16)
import numpy as np
import pytest
import safetensors

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"

# Holds a folder for each model, named as on the hub less the owner, with layer 0 alone.
FIRST_LAYERS = os.environ.get("QGEMM_TEST_MODELS")


def folder(model):
    """A checkpoint of `model` that has config.json and at least layer 0."""
    if FIRST_LAYERS:
        return Path(FIRST_LAYERS, model.split("/")[1])
    patterns = ["*.json", "*.txt", "*.safetensors"]
    return Path(huggingface_hub.snapshot_download(model, allow_patterns=patterns))


def whole_folder(model):
    """The checkpoint with every layer and the tokenizer."""
    if FIRST_LAYERS:
        pytest.skip("QGEMM_TEST_MODELS holds first layers only")
    return folder(model)


def config(model):
    return json.loads((folder(model) / "config.json").read_text())


def first_layer_weight(model, module):
    """The weight of layer 0's `module`, such as "mlp.up_proj", in float32."""
    name = f"model.layers.0.{module}.weight"
    for shard in folder(model).glob("*.safetensors"):
        with safetensors.safe_open(shard, "numpy") as tensors:
            if name in tensors.keys():  # noqa: SIM118  (not a mapping)
                return tensors.get_tensor(name).astype(np.float32)
    raise KeyError(f"{model} has no {name}")
