"""FastDeploy's configs and models as a worker builds them, with no GPU, engine or other rank."""

import logging
import os
import sys
import warnings
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from importlib.metadata import entry_points
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any
from unittest import mock

import paddle

from .recipe import NAME


def is_named() -> bool:
    return NAME in os.environ.get("FD_PLUGINS", "").split(",")


@contextmanager
def imported() -> Iterator[str]:
    """Import FastDeploy with the plug-in, and yield its version. It leaves no logs behind."""
    if find_spec("fastdeploy") is None:
        raise ImportError("FastDeploy is not installed in this environment")
    if not entry_points(group="fastdeploy.model_register_plugins", name=NAME):
        raise ImportError("FastDeploy cannot find the plug-in; install paddle-qgemm with pip")
    with TemporaryDirectory() as scratch, ExitStack() as stack:
        variables = dict.fromkeys(("FD_LOG_DIR", "PROMETHEUS_MULTIPROC_DIR"), scratch)
        stack.enter_context(
            mock.patch.dict(os.environ, variables, FD_PLUGINS=NAME, DO_NOT_TRACK="1")
        )
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        logging.disable(logging.WARNING)
        stack.callback(logging.disable, logging.NOTSET)
        yield import_module("fastdeploy").__version__


def configure(folder: Path, quantization: str | None, rank: int, group: Any, **options: Any) -> Any:
    """Return a rank's FDConfig for `--model folder --quantization ...` and further options."""
    from fastdeploy import config
    from fastdeploy.model_executor.layers.quantization import parse_quant_config
    from fastdeploy.scheduler import SchedulerConfig

    args = {
        "model": str(folder),
        "quantization": quantization,
        "max_model_len": 512,
        "load_choices": "default_v1",
        "dynamic_load_weight": False,
        "engine_worker_queue_port": [0] * options.get("data_parallel_size", 1),  # never opened
        "moe_gate_fp32": True,
        **options,
    }
    model, parallel = config.ModelConfig(args), config.ParallelConfig(args)
    ranks = parallel.tensor_parallel_size
    parallel.data_parallel_rank, parallel.tensor_parallel_rank = divmod(rank, ranks)
    parallel.tp_group = group if ranks > 1 else None
    model.pretrained_config.tensor_parallel_rank = parallel.tensor_parallel_rank
    model.pretrained_config.tensor_model_parallel_size = ranks
    if parallel.use_ep:
        experts = model.moe_num_experts
        experts = experts[0] if isinstance(experts, list) else experts or 0
        parallel.ep_group, parallel.expert_parallel_rank = group, rank
        parallel.num_experts_per_rank = experts // parallel.expert_parallel_size
        parallel.num_experts_start_offset = rank * parallel.num_experts_per_rank
    with mock.patch.object(config, "get_host_ip", lambda: "127.0.0.1"):  # it would ask the network
        return config.FDConfig(
            model_config=model,
            parallel_config=parallel,
            cache_config=config.CacheConfig(args | {"model_cfg": model}),
            load_config=config.LoadConfig(args),
            scheduler_config=SchedulerConfig(args),
            graph_opt_config=config.GraphOptimizationConfig({"use_cudagraph": False}),
            speculative_config=config.SpeculativeConfig({}),
            eplb_config=config.EPLBConfig(options.get("eplb_config")),
            routing_replay_config=config.RoutingReplayConfig(None),
            quant_config=parse_quant_config(Namespace(**args), model, False, True),
            test_mode=True,
        )


@contextmanager
def alone(rank: int, ranks: int) -> Iterator[Any]:
    """Let this process build one rank's layers on the CPU. Yields a group that cannot talk."""
    from fastdeploy.model_executor.layers import activation, linear
    from fastdeploy.platforms import current_platform
    from paddle.distributed import fleet
    from paddle.distributed.fleet.layers.mpu import mp_layers, random
    from paddle.distributed.fleet.utils import sequence_parallel_utils

    group = SimpleNamespace(rank=rank, nranks=ranks, world_size=ranks, id=0)
    topology = SimpleNamespace(
        get_model_parallel_group=lambda: group,
        get_model_parallel_rank=lambda: rank,
        get_model_parallel_world_size=lambda: ranks,
    )
    cuda = SimpleNamespace(is_cuda=lambda: True)  # these two layers refuse to be built elsewhere
    changes = [
        (current_platform, "is_cuda", lambda: False),
        (linear, "current_platform", cuda),
        (activation, "current_platform", cuda),
        (fleet.fleet, "_hcg", topology),
        (fleet.fleet, "_user_defined_strategy", fleet.DistributedStrategy()),
        (sys.modules[f"{fleet.__name__}.base.topology"], "_HYBRID_PARALLEL_GROUP", topology),
        (random.get_rng_state_tracker(), "rng_state", ExitStack),
        (mp_layers, "is_fused_matmul_bias_supported", lambda: True),
        (sequence_parallel_utils, "is_fused_matmul_bias_supported", lambda: True),
    ]
    with ExitStack() as stack:
        for change in changes:
            stack.enter_context(mock.patch.object(*change, create=True))
        stack.enter_context(paddle.device.device_guard("cpu"))
        yield group


def check(folder: Path, quantization: str | None, tensor: int, expert: int) -> list[str]:
    """Load every rank as far as packing, and say what the layers would run as."""
    from .config import QGemmConfig
    from .loader import describe

    options = {"tensor_parallel_size": tensor}
    if expert > 1:
        options |= {"data_parallel_size": expert // tensor, "enable_expert_parallel": True}
    for rank in range(max(tensor, expert)):
        with alone(rank % tensor, tensor) as group:
            fd_config = configure(folder, quantization, rank, group, **options)
            if not isinstance(fd_config.quant_config, QGemmConfig):
                raise ValueError(
                    f"{folder} is not a converted folder, so FastDeploy would serve it without the "
                    f"plug-in; name {NAME} or one of its formats with --quantization"
                )
            fd_config.quant_config.is_dry_run = True
            lines = describe(load(fd_config))
    return lines


def load(fd_config: Any) -> Any:
    from fastdeploy.model_executor.model_loader import get_model_loader

    with paddle.no_grad():
        return get_model_loader(fd_config.load_config).load_model(fd_config)
