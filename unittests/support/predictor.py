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


def predict(prefix, device, inputs):
    """Runs the model once, on arrays by name, and returns its outputs."""
    predictor = predictor_of(prefix, device)
    for name, array in inputs.items():
        predictor.get_input_handle(name).copy_from_cpu(array)
    predictor.run()
    handles = map(predictor.get_output_handle, predictor.get_output_names())
    return [handle.copy_to_cpu() for handle in handles]
