"""A device that the kernels cannot run on is an error that says what to do. Both are stand-ins."""

import os
import subprocess
import sys

import pytest

from build_support import libraries, toolchain
from paddle_qgemm.operators import native

pytestmark = pytest.mark.host

OTHER_GPU = r"""
#include <cstdio>
#include "launch.cuh"

cudaError_t cudaGetDevice(int* device) { return *device = 0, cudaSuccess; }
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  return *value = attribute == cudaDevAttrComputeCapabilityMajor ? MAJOR : 0, cudaSuccess;
}
const char* cudaGetErrorString(cudaError_t) { return ""; }
cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t*, const void*, void**) {
  return std::puts("launched"), cudaSuccess;
}

void kernel(int) {}
int main() {
  const auto call = [] { qgemm::require_hopper(), qgemm::launch(kernel, {}, nullptr, 0); };
  if (auto message = qgemm::report(call)) std::puts(message);
}
"""

OTHER_MAKERS_DEVICE = r"""
#include <cstdlib>
#include <cstring>
#include "paddle/phi/backends/device_ext.h"

void InitPlugin(CustomRuntimeParams* params) {
  PADDLE_CUSTOM_RUNTIME_CHECK_VERSION(params);
  params->device_type = params->sub_device_type = const_cast<char*>("other");
  C_DeviceInterface& api = *params->interface = {sizeof(api)};
  const auto succeed = [](auto...) { return C_SUCCESS; };
  api.set_device = api.synchronize_device = succeed;
  api.get_device = [](C_Device device) { return device->id = 0, C_SUCCESS; };
  api.create_stream = succeed, api.destroy_stream = api.synchronize_stream = succeed;
  api.create_event = succeed, api.destroy_event = api.synchronize_event = succeed;
  api.record_event = api.stream_wait_event = succeed;
  api.get_device_count = [](size_t* count) { return *count = 1, C_SUCCESS; };
  api.get_device_list = [](size_t* ids) { return *ids = 0, C_SUCCESS; };
  api.device_min_chunk_size = [](C_Device, size_t* size) { return *size = 256, C_SUCCESS; };
  api.device_memory_stats = [](C_Device, size_t* total, size_t* free) {
    return *total = *free = 1 << 30, C_SUCCESS;
  };
  api.device_memory_allocate = [](C_Device, void** data, size_t size) {
    return *data = std::malloc(size), C_SUCCESS;
  };
  api.device_memory_deallocate = succeed;
  api.memory_copy_h2d = api.memory_copy_d2h = [](C_Device, void* to, const void* from, size_t n) {
    return std::memcpy(to, from, n), C_SUCCESS;
  };
}
"""

CALLS = """
import numpy as np, paddle, paddle_qgemm as pq
paddle.set_device("other:0")
x = np.ones((4, 16), "float32")
xq = paddle.to_tensor(x.astype("uint8")).view(paddle.float8_e4m3fn)
weight, scale = pq.pack_weight(x, "fp8"), paddle.to_tensor(x[0, :1])
for call in (lambda: pq.quantize(scale, "token"), lambda: pq.matmul(xq, scale, weight)):
    try:
        call()
    except (RuntimeError, ValueError) as error:
        print(error)
"""


def compile_to(path, source, *flags):
    command = ["g++", "-std=c++17", *flags, "-x", "c++", "-", "-o", path]
    subprocess.run(command, input=source, text=True, check=True, cwd=libraries.ROOT)


@pytest.mark.parametrize("major", [8, 9, 10])
def test_only_hopper_is_launched_on(tmp_path, major):
    cuda = toolchain.find_cuda() or pytest.skip("needs CUDA's headers")
    program = tmp_path / "launch"
    compile_to(program, OTHER_GPU, f"-DMAJOR={major}", "-Igpu_kernels", *cuda.include_flags)
    output = toolchain.output_of(str(program))
    assert ("launched" in output) == (major == 9)
    assert (f"capability {major}.0" in output and "use a Hopper GPU" in output) == (major != 9)


def test_another_device_never_falls_back_to_the_cpu(tmp_path):
    headers = toolchain.find_paddle().folder / "include"
    compile_to(tmp_path / "libother.so", OTHER_MAKERS_DEVICE, "-shared", "-fPIC", f"-I{headers}")
    environment = {**os.environ, "CUSTOM_DEVICE_ROOT": str(tmp_path)}
    info = native.build_info()
    if info["paddle_gpu"]:
        pytest.skip("needs the custom-device interface of Paddle's CPU wheel")
    run = subprocess.run(
        [sys.executable, "-c", CALLS], env=environment, capture_output=True, text=True
    )
    advice = "on the CPU or on a CUDA device" if info["cuda"] else "CPU-only: put nvcc"
    assert run.stdout.count(advice) == 2, run.stdout + run.stderr
