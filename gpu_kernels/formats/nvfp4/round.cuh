// Rounds a weight to NVFP4, with the search of formats/nvfp4.py. A warp takes a channel, and goes
// over it twice: for its global scale, and then with a group to each lane.
#pragma once

#include "pack/rounding.cuh"

namespace qgemm::pack {

constexpr int kNvGroup = unpacked_of(QGEMM_NVFP4).scale_columns;

// The candidates for a scale, as codes beside the one that takes a group's largest magnitude to 6.
__constant__ const int kNeighbours[] = {0, -1, -2, 1, 3, 4, 5, 6};
constexpr int kLargestFirstScale = 256;

__device__ inline float e4m3_value(int code) {
  __nv_fp8_e4m3 number;
  number.__x = code;
  return static_cast<float>(number);
}

// In a sum with 2^22 times its power of two, a number keeps one bit after its first.
__device__ inline float nearest_e2m1_magnitude(float x) {
  x = fminf(x, 6);
  const float large = fmaxf(__uint_as_float(__float_as_uint(x) & 0x7f800000), 1) * 0x1p22f;
  return __fsub_rn(__fadd_rn(x, large), large);
}

// Errors are whole 128ths of a step, so their squares add up exactly, in any order.
__device__ inline float choose_e4m3_scale(const float (&group)[kNvGroup]) {
  float amax = 0;
#pragma unroll
  for (float weight : group) amax = fmaxf(amax, fabsf(weight));
  const int nearest = __nv_fp8_e4m3(amax / 6).__x;
  float best = 0, least = INFINITY;
#pragma unroll 1
  for (int neighbour : kNeighbours) {
    const float scale = e4m3_value(min(max(nearest + neighbour, 1), 0x7e)), fine = 128 / scale;
    float sum = 0;
#pragma unroll
    for (float weight : group) {
      const float steps = rintf(fabsf(weight) * fine) / 128;
      const float error = steps - nearest_e2m1_magnitude(steps);
      sum += error * error;
    }
    if (const float error = sum * (scale * scale); error < least) best = scale, least = error;
  }
  return best;
}

template <class T>
__global__ void round_to_nvfp4(const qgemm_quantize_weight_args args) {
  wait_for_previous_kernel();
  const int64_t channel = (int64_t{blockIdx.x} * blockDim.x + threadIdx.x) / kWarp;
  if (channel >= int64_t{args.experts} * args.n) return;
  const int row = channel % args.n, lane = threadIdx.x % kWarp;
  const Matrix<T> weight(args.weight, channel / args.n, args.n, args.k);

  float amax = QGEMM_MIN_AMAX;
  bool refused = false;
  for (int column = lane; column < args.k; column += kWarp) {
    const float x = static_cast<float>(weight(row, column));
    refused |= !isfinite(x), amax = fmaxf(amax, fabsf(x));
  }
  if (refused) *args.refused = 1;
  const float global_scale = largest_among(kWarp, amax) / (6 * kLargestFirstScale);
  if (lane == 0) args.global_scales[channel] = global_scale;

  static_assert(kNvGroup == QGEMM_ALIGNMENT, "a row of values must be whole groups");
  const int groups = groups_in<kNvGroup>(args.k);
  for (int index = lane; index < groups; index += kWarp) {
    float group[kNvGroup];
#pragma unroll
    for (int i = 0; i < kNvGroup; ++i) {
      group[i] = static_cast<float>(weight(row, index * kNvGroup + i)) / global_scale;
    }
    const float scale = choose_e4m3_scale(group);
    uint64_t nibbles = 0;
#pragma unroll
    for (int i = 0; i < kNvGroup; ++i) nibbles |= uint64_t{nearest_e2m1(group[i] / scale)} << 4 * i;
    args.scales[channel * groups + index] = scale;
    static_cast<uint64_t*>(args.values)[channel * groups + index] = nibbles;
  }
}

}  // namespace qgemm::pack
