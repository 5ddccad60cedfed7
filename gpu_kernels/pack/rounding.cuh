// What the kernels that round a weight share.
#pragma once

#include "pack/matrices.cuh"
#include "quantize/e4m3.cuh"

namespace qgemm::pack {

constexpr int kShare = 32;  // the weights of a group that one thread holds

// Over each run of `lanes` threads, all of whose warp must call.
__device__ inline float largest_among(int lanes, float value) {
  for (int step = 1; step < lanes; step *= 2) {
    value = fmaxf(value, __shfl_xor_sync(~0u, value, step));
  }
  return value;
}

__device__ inline float sum_among(int lanes, float value) {
  for (int step = 1; step < lanes; step *= 2) {
    value = __fadd_rn(value, __shfl_xor_sync(~0u, value, step));
  }
  return value;
}

// Ties go to the even code.
__device__ inline uint32_t nearest_e2m1(float x) {
  const float a = fabsf(x);
  return __float_as_uint(x) >> 31 << 3 | ((a > 0.25f) + (a >= 0.75f) + (a > 1.25f) + (a >= 1.75f) +
                                          (a > 2.5f) + (a >= 3.5f) + (a > 5.0f));
}

// A thread's share of a group of integers: every kLanes-th weight.
template <class T, int kGroup>
struct GroupShare {
  static constexpr int kLanes = kGroup / kShare;

  float weights[kShare];
  int64_t group, channel;
  int first;
  bool is_spare, refused = false;

  __device__ explicit GroupShare(const qgemm_quantize_weight_args& args) {
    const int per_row = groups_in<kGroup>(args.k);
    const int64_t count = int64_t{args.experts} * args.n * per_row;
    group = (int64_t{blockIdx.x} * blockDim.x + threadIdx.x) / kLanes;
    // Threads past the end repeat the last group, since a whole warp must take part in a shuffle.
    is_spare = group >= count;
    if (is_spare) group = count - 1;
    channel = group / per_row, first = group % per_row * kGroup + threadIdx.x % kLanes;
    const Matrix<T> weight(args.weight, channel / args.n, args.n, args.k);
#pragma unroll
    for (int i = 0; i < kShare; ++i) {
      weights[i] = static_cast<float>(weight(channel % args.n, first + kLanes * i));
      refused |= !isfinite(weights[i]);
    }
  }

  // Whether this thread writes what the group has once.
  __device__ bool leads() const { return !is_spare && threadIdx.x % kLanes == 0; }

  // `nearest` turns a weight, in steps of the scale, into its value.
  template <class Nearest>
  __device__ void store(const qgemm_quantize_weight_args& args, float scale,
                        Nearest nearest) const {
    if (is_spare) return;
    if (refused) *args.refused = 1;
    if (leads()) args.scales[group] = scale;
    const int pitch = padded_pitch(args.k);
    int8_t* values = static_cast<int8_t*>(args.values) + channel * pitch;
#pragma unroll
    for (int i = 0; i < kShare; ++i) {
      const int column = first + kLanes * i;
      if (column < pitch) values[column] = static_cast<int8_t>(nearest(weights[i] / scale));
    }
  }
};

template <int kGroup>
void run_on_groups(void (*kernel)(qgemm_quantize_weight_args),
                   const qgemm_quantize_weight_args& args, void* stream) {
  const int64_t groups = int64_t{args.experts} * args.n * groups_in<kGroup>(args.k);
  run(kernel, groups * (kGroup / kShare), kRoundingThreads, args, stream);
}

}  // namespace qgemm::pack
