// Chooses the thread's GPU. It knows nothing of Paddle, so a test can stand in for CUDA.
#pragma once

#include <cuda_runtime.h>

#include "errors.h"

namespace qgemm::ops {

inline std::string cuda_version_name(int version) {
  return std::to_string(version / 1000) + "." + std::to_string(version % 1000 / 10);
}

// Paddle's own runtime may be older than ours, so the driver can suit Paddle and not us.
[[noreturn]] inline void refuse_driver() {
  int driver = 0;
  cudaDriverGetVersion(&driver);
  if (driver == 0) fail(Error::kRuntime, "there is no NVIDIA driver: install one, or use the CPU");
  constexpr int kMajor = CUDART_VERSION / 1000;
  fail(Error::kRuntime, "paddle-qgemm was built with CUDA ", cuda_version_name(CUDART_VERSION),
       ", but NVIDIA's driver supports only CUDA ", cuda_version_name(driver),
       ": install a driver for CUDA ", kMajor, kMajor == 13 ? " (580 or later)" : "",
       ", or build again with NVCC set to an nvcc that this one supports, 12.6 or later");
}

inline void check(cudaError_t error, const char* action) {
  if (error == cudaErrorInsufficientDriver) refuse_driver();
  if (error != cudaSuccess) fail(Error::kRuntime, action, ": ", cudaGetErrorString(error));
}

// The runtime answers 0 for the GPU of a thread that has chosen none. Only the driver can tell.
inline bool thread_has_context() {
  static const auto current_context = [] {
    void* function = nullptr;
    check(cudaGetDriverEntryPointByVersion("cuCtxGetCurrent", &function, 12000, cudaEnableDefault,
                                           nullptr),
          "finding cuCtxGetCurrent");
    if (!function) fail(Error::kRuntime, "NVIDIA's driver has no cuCtxGetCurrent");
    return reinterpret_cast<int (*)(void**)>(function);
  }();
  void* context = nullptr;
  return current_context(&context) == 0 && context;
}

// Returns the GPU to go back to afterwards, or -1. Going back to one that the thread never used
// would make a context there, which takes hundreds of MB from whoever owns that GPU.
inline int select_gpu(int gpu) {
  int current;
  check(cudaGetDevice(&current), "finding the current GPU");
  const bool go_back = current != gpu && thread_has_context();
  // Set even when equal: a new thread has no context until then.
  check(cudaSetDevice(gpu), "selecting x's GPU");
  return go_back ? current : -1;
}

}  // namespace qgemm::ops
