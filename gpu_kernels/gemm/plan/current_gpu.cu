#include "gemm/plan/current_gpu.h"

#include <algorithm>

#include "gemm/plan/plan.h"
#include "launch.cuh"

namespace qgemm {
namespace {

// Stands for the GEMMs, whose shared memory is what fills an SM. It is never launched.
__global__ void whole_sm() {}

// In CTAs that each fill an SM.
int largest_cluster() {
  cudaLaunchConfig_t config = {};
  config.gridDim = dim3(kMaxSplits);
  config.blockDim = dim3(128 * (kConsumers + 1));
  config.dynamicSmemBytes = shared_bytes_per_cta(1);
  check(cudaFuncSetAttribute(whole_sm, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             config.dynamicSmemBytes),
        "reserving shared memory");
  int size = 0;
  check(cudaOccupancyMaxPotentialClusterSize(&size, whole_sm, &config),
        "asking for the largest cluster");
  return std::clamp(size, 1, kMaxSplits);
}

}  // namespace

Gpu current_gpu(int max_sms) {
  Gpu gpu = once_for_device([] {
    require_hopper();
    return Gpu{multiprocessor_count(), 0, largest_cluster()};
  });
  gpu.max_sms = max_sms;
  return gpu;
}

}  // namespace qgemm
