"""Choosing the thread's GPU, over a stand-in for CUDA that prints each GPU it is switched to."""

import subprocess

import pytest

from build_support import libraries, toolchain

pytestmark = pytest.mark.host

PROGRAM = r"""
#include <cstdio>
#include <stdexcept>
#include "current_gpu.h"

int driver, bound;  // the GPU of the thread's context, or -1

void qgemm::raise(Error, const std::string& message) { throw std::runtime_error(message); }
const char* cudaGetErrorString(cudaError_t) { return "a bare message"; }
cudaError_t cudaDriverGetVersion(int* version) { return *version = driver, cudaSuccess; }
cudaError_t cudaSetDevice(int gpu) { return std::printf("%d ", bound = gpu), cudaSuccess; }
cudaError_t cudaGetDevice(int* gpu) {
  return *gpu = bound < 0 ? 0 : bound, driver < 12000 ? cudaErrorInsufficientDriver : cudaSuccess;
}
int current_context(void** context) { return *context = bound < 0 ? nullptr : &bound, 0; }
cudaError_t cudaGetDriverEntryPointByVersion(const char*, void** function, unsigned,
                                             unsigned long long, cudaDriverEntryPointQueryResult*) {
  return *function = reinterpret_cast<void*>(current_context), cudaSuccess;
}

int main(int, char** arguments) {
  driver = atoi(arguments[1]), bound = atoi(arguments[2]);
  try {
    const int previous = qgemm::ops::select_gpu(atoi(arguments[3]));
    if (previous >= 0) cudaSetDevice(previous);
  } catch (const std::exception& error) {
    std::puts(error.what());
  }
}
"""


@pytest.fixture(scope="module")
def cuda():
    return toolchain.find_cuda() or pytest.skip("needs CUDA's headers")


@pytest.fixture(scope="module")
def select(cuda, tmp_path_factory):
    program = str(tmp_path_factory.mktemp("current_gpu") / "select")
    command = [
        "g++",
        "-std=c++17",
        "-Icustom_ops",
        *cuda.include_flags,
        "-xc++",
        "-",
        "-o",
        program,
    ]
    subprocess.run(command, input=PROGRAM, text=True, check=True, cwd=libraries.ROOT)
    return lambda *numbers: toolchain.output_of(program, *map(str, numbers)).strip()


@pytest.mark.parametrize(
    "bound, wanted, switches",
    [(-1, 3, "3"), (-1, 0, "0"), (0, 3, "3 0"), (2, 0, "0 2"), (3, 3, "3")],
)
def test_a_thread_goes_back_only_to_a_gpu_that_it_had(select, bound, wanted, switches):
    assert select(13000, bound, wanted) == switches


def test_an_old_driver_is_named_with_both_versions_and_the_fix(select, cuda):
    message = select(11080, -1, 0)
    for text in f"built with CUDA {cuda.version}", "only CUDA 11.8", "install a driver", "NVCC":
        assert text in message
    assert "no NVIDIA driver" in select(0, -1, 0)
