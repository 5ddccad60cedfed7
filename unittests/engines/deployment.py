"""Builds FastDeploy's configs and models as its worker does, with no engine, worker or server.

Those report usage. FastDeploy is imported inside the functions, so that tests collect without it.
"""

import copy
import os
import sys
from importlib.metadata import entry_points
from types import SimpleNamespace

import numpy as np
import paddle
import stand_ins

from paddle_qgemm.engines.fastdeploy import dry_run


def start(folder, scratch):
    assert entry_points(group="fastdeploy.model_register_plugins", name="qgemm"), (
        "the plug-in's entry point is not installed: install paddle-qgemm again"
    )
    os.environ.update(
        DO_NOT_TRACK="1",
        FD_PLUGINS="qgemm",
        FD_LOG_DIR=str(scratch),
        PROMETHEUS_MULTIPROC_DIR=str(scratch),
        FD_SiluAndMul_USE_PHI_SWIGLU="1",
    )
    sys.path.insert(0, str(folder))
    with paddle.device.device_guard("cpu"):
        stand_ins.install()


def configure(folder, quantization=None, *, rank=0, group=None, **options):
    """Returns the FDConfig for `--model folder --quantization ...` and further options."""
    return dry_run.configure(folder, quantization, rank, group, **options)


def load(folder, quantization=None, **options):
    """Loads a model in the default dtype. Paddle's CPU wheel can run one in float32 only."""
    stand_ins.join_fleet()
    return dry_run.load(configure(folder, quantization, **options))


def load_rank(folder, quantization, rank, ranks, draft=None):
    """Loads one tensor-parallel rank with no other process, or with `draft` its draft model."""
    with dry_run.alone(rank, ranks) as group:
        options = {"rank": rank, "group": group, "tensor_parallel_size": ranks}
        fd_config = configure(folder, quantization, **options)
        fd_config.speculative_config.method = draft and "mtp"
        model = dry_run.load(fd_config)
        return dry_run.load(_of_draft(fd_config, model, draft)) if draft else model


def _of_draft(main_config, main_model, folder):
    """The config that FastDeploy's proposer, which needs a GPU to be imported, gives a draft."""
    fd_config = copy.deepcopy(main_config)
    model, speculative = fd_config.model_config, fd_config.speculative_config
    speculative.sharing_model, speculative.model_type = main_model, "mtp"
    model.model, model.architectures = str(folder), [model.architectures[0].replace("Moe", "MTP")]
    model.start_layer_index, model.num_hidden_layers = model.num_hidden_layers, 1
    if model.model_type.startswith("ernie"):
        model.prefix_layer_name, model.pretrained_config.prefix_name = (
            "mtp_block",
            "ernie.mtp_block",
        )
    return fd_config


@paddle.no_grad()
def logits(model, tokens, attention=None, is_dummy=False):
    """Runs a sequence, or with the `attention` of an earlier call its continuation."""
    ids = paddle.to_tensor(np.asarray(tokens, np.int64))
    backend = attention or stand_ins.Attention()
    meta = SimpleNamespace(attn_backend=backend, is_zero_size=False, ids_remove_padding=ids)
    meta.is_dummy_or_profile_run = is_dummy
    return model.compute_logits(model({"ids_remove_padding": ids}, meta)).numpy()
