"""Opens a model that `paddle.jit.save` wrote in `paddle.inference`."""

import paddle


def predictor_of(prefix, device):
    config = paddle.inference.Config(f"{prefix}.json", f"{prefix}.pdiparams")
    config.disable_glog_info()
    kind = device.split(":")[0]
    if kind == "gpu":
        config.enable_use_gpu(256, 0)
    elif kind != "cpu":
        config.enable_custom_device(kind, 0)
    return paddle.inference.create_predictor(config)
