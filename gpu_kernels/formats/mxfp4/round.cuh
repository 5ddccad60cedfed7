// Rounds a weight to e2m1, with the scales of formats/mxfp4.py. A warp takes a channel, a quad to
// each lane, and goes over it twice: for the lowest scale that it allows, and for the codes.
#pragma once

#include "pack/rounding.cuh"
#include "pack/to_fp8.cuh"

namespace qgemm::pack {

constexpr int kMxGroup = unpacked_of(QGEMM_MXFP4).scale_columns;
constexpr int kLanesPerMxGroup = kMxGroup / 4;

// The power of two that brings a largest magnitude to 3.5 or more, below 7.
__device__ inline float e2m1_scale(float amax) {
  amax = fminf(fmaxf(amax, QGEMM_MIN_AMAX), 0x6p125f);  // more would round to infinity
  return __uint_as_float((__float_as_uint(amax) + (1 << 21)) & 0x7f800000) / 4;
}

__device__ inline float largest_of(float4 x) {
  return fmaxf(fmaxf(fabsf(x.x), fabsf(x.y)), fmaxf(fabsf(x.z), fabsf(x.w)));
}

template <class T>
__global__ void round_to_e2m1(const qgemm_quantize_weight_args args) {
  wait_for_previous_kernel();
  const int64_t channel = (int64_t{blockIdx.x} * blockDim.x + threadIdx.x) / kWarp;
  if (channel >= int64_t{args.experts} * args.n) return;
  const int row = channel % args.n, lane = threadIdx.x % kWarp, pitch = padded_pitch(args.k);
  QuadReader<T> read{args, channel / args.n};

  float amax = 0;
  for (int column = 4 * lane; column < args.k; column += 4 * kWarp) {
    amax = fmaxf(amax, largest_of(read(row, column)));
  }
  const float lowest = e2m1_scale(largest_among(kWarp, amax)) * 0x1p-14f;
  if (read.refused) *args.refused = 1;

  // Lanes past K go on too, since a whole warp must take part in a shuffle.
  for (int column = 4 * lane; column - 4 * lane < args.k; column += 4 * kWarp) {
    const float4 x = read(row, column);
    const float scale = fmaxf(e2m1_scale(largest_among(kLanesPerMxGroup, largest_of(x))), lowest);
    if (column >= pitch) continue;
    if (column % kMxGroup == 0) {
      args.scales[channel * groups_in<kMxGroup>(args.k) + column / kMxGroup] = scale;
    }
    static_cast<uint16_t*>(args.values)[(channel * pitch + column) / 4] =
        nearest_e2m1(x.x / scale) | nearest_e2m1(x.y / scale) << 4 |
        nearest_e2m1(x.z / scale) << 8 | nearest_e2m1(x.w / scale) << 12;
  }
}

}  // namespace qgemm::pack
