// What both steps of packing share: reading a weight at any strides, and launching.
#pragma once

#include <climits>

#include "launch.cuh"
#include "pack/packer.h"
#include "pack/unpacked.h"

namespace qgemm::pack {

constexpr int kBlock = 128;  // a weight is packed in blocks of so many channels by so much of K
constexpr int kWarp = 32;
constexpr int kRoundingThreads = 256;

using packed_sizes::blocks;

constexpr int padded_pitch(int k) {
  return (k + QGEMM_ALIGNMENT - 1) / QGEMM_ALIGNMENT * QGEMM_ALIGNMENT;
}

template <int kGroup>
constexpr int groups_in(int k) {
  return (k + kGroup - 1) / kGroup;
}

// One expert's [N, K]. Past either edge it reads as zero, which is every format's padding.
template <class T>
struct Matrix {
  const T* data;
  int64_t row_stride, column_stride;
  int n, k;

  __device__ Matrix(const qgemm_matrices& all, int64_t expert, int n, int k)
      : data(static_cast<const T*>(all.data) + expert * all.expert_stride),
        row_stride(all.row_stride),
        column_stride(all.column_stride),
        n(n),
        k(k) {}

  __device__ T operator()(int row, int column) const {
    return row < n && column < k ? data[row * row_stride + column * column_stride] : T{};
  }
};

// Clears `refused`, which the kernel's threads can then only set, and launches the kernel.
template <class Args>
void run(void (*kernel)(Args), int64_t threads, int threads_per_cta, const Args& args,
         void* stream) {
  const int64_t ctas = (threads + threads_per_cta - 1) / threads_per_cta;
  require(ctas <= INT_MAX, "the weight is too large for one call: pack fewer experts at a time");
  require_hopper();
  check(cudaMemsetAsync(args.refused, 0, sizeof(int32_t), static_cast<cudaStream_t>(stream)),
        "clearing a flag");
  launch(kernel, {dim3(ctas), dim3(threads_per_cta)}, stream, args);
}

}  // namespace qgemm::pack
