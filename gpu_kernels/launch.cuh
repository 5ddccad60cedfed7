// Dependent launch: a kernel may start while the one before it on the stream is finishing.
// https://docs.nvidia.com/cuda/parallel-thread-execution/#parallel-synchronization-and-communication-instructions-griddepcontrol
#pragma once

#include <cuda_runtime.h>

#include <string>

#include "status.h"

namespace qgemm {

inline int current_device() {
  int device;
  check(cudaGetDevice(&device), "finding the current GPU");
  return device;
}

// What `ask` says of the current GPU. A thread asks again only after it has moved to another. Each
// lambda has a memory of its own.
template <class Ask>
auto once_for_device(Ask ask) {
  thread_local int asked = -1;
  thread_local decltype(ask()) answer;
  if (const int device = current_device(); device != asked) answer = ask(), asked = device;
  return answer;
}

// Sets an attribute that is the same in all of a kernel's launches.
template <auto kKernel, cudaFuncAttribute kAttribute, int kValue>
void set_once() {
  once_for_device([] {
    check(cudaFuncSetAttribute(kKernel, kAttribute, kValue), "reserving shared memory");
    return true;
  });
}

template <auto kKernel, int kBytes>
void allow_shared_bytes() {
  set_once<kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kBytes>();
}

// For a short kernel that a GEMM follows. An SM trades L1 for shared memory only while it is empty,
// so a GEMM with two CTAs to an SM would otherwise crowd onto the first SMs that this kernel
// leaves, and take up to half as long again.
template <auto kKernel>
void leave_shared_memory() {
  set_once<kKernel, cudaFuncAttributePreferredSharedMemoryCarveout,
           cudaSharedmemCarveoutMaxShared>();
}

inline int device_attribute(cudaDeviceAttr attribute) {
  int value;
  check(cudaDeviceGetAttribute(&value, attribute, current_device()), "querying the GPU");
  return value;
}

// Every function of the C interface that launches calls this once, before anything that would fail
// less clearly.
inline void require_hopper() {
  const int major = device_attribute(cudaDevAttrComputeCapabilityMajor);
  if (major == 9) return;
  throw std::runtime_error(
      "this GPU has compute capability " + std::to_string(major) + "." +
      std::to_string(device_attribute(cudaDevAttrComputeCapabilityMinor)) +
      ", but the kernels need 9.0: use a Hopper GPU (H100, H200, H800, H20), or CPU tensors");
}

inline int multiprocessor_count() { return device_attribute(cudaDevAttrMultiProcessorCount); }

struct LaunchShape {
  dim3 grid, block;
  int shared_bytes = 0;
  unsigned cluster = 1;
};

// `kernel` must wait for the previous one before it reads or writes global memory.
template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), const LaunchShape& shape, void* stream,
            const Arguments&... arguments) {
  cudaLaunchAttribute attributes[2] = {};
  attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attributes[0].val.programmaticStreamSerializationAllowed = 1;
  attributes[1].id = cudaLaunchAttributeClusterDimension;
  attributes[1].val.clusterDim = {shape.cluster, 1, 1};
  const cudaLaunchConfig_t config = {shape.grid,
                                     shape.block,
                                     static_cast<size_t>(shape.shared_bytes),
                                     static_cast<cudaStream_t>(stream),
                                     attributes,
                                     shape.cluster > 1 ? 2u : 1u};
  check(cudaLaunchKernelEx(&config, kernel, arguments...), "launching a kernel");
}

__device__ inline void wait_for_previous_kernel() {
  asm volatile("griddepcontrol.wait;" ::: "memory");
}

// In place of the wait, for data that was final before the previous kernel began. An acquiring load
// of any byte drops what this SM's L1 may still hold of an earlier call.
__device__ inline void see_settled_data(const void* byte) {
  asm volatile("{ .reg .b32 unused; ld.acquire.gpu.global.u8 unused, [%0]; }" ::"l"(byte)
               : "memory");
}

// The next kernel may begin its set-up once a thread of every CTA has come here. The last kernel of
// a call must never do this: the next is then someone else's, and some of those do not wait.
__device__ inline void start_next_kernel() { asm volatile("griddepcontrol.launch_dependents;"); }

}  // namespace qgemm
