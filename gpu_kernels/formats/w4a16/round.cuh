// Rounds a weight to integers of four or eight bits with zero points, with the search of
// formats/wna16.py.
#pragma once

#include "pack/rounding.cuh"

namespace qgemm::pack {

// How many steps a group's range may span.
__constant__ const float kInt4Reaches[] = {15, 14.5, 15.25, 15.5, 16, 16.5, 17.25, 18};
__constant__ const float kInt8Reaches[] = {255, 256};

// A positive scale, rounded up to fp16 for weights of that type, and otherwise to bf16.
template <class T>
__device__ float round_up_scale(float scale) {
  constexpr bool kHalf = std::is_same_v<T, half>;
  constexpr uint32_t kDropped = kHalf ? 0x1fff : 0xffff;
  const float rounded = __uint_as_float((__float_as_uint(scale) + kDropped) & ~kDropped);
  return kHalf ? ceilf(rounded * 0x1p24f) * 0x1p-24f : rounded;  // for fp16's subnormals
}

template <int kBits>
struct IntegerGrid {
  static constexpr float kLowest = -(1 << (kBits - 1)), kHighest = -kLowest - 1;

  float scale, zero;

  __device__ static float clamp(float value) { return fminf(fmaxf(value, kLowest), kHighest); }
  __device__ float nearest(float steps) const { return clamp(rintf(steps) + zero); }

  // In steps. Whole 64ths have exact squares and sums, so the order of adding does not matter.
  __device__ float squared_error(const float (&share)[kShare]) const {
    const float fine = 64 / scale;
    float sum = 0;
#pragma unroll
    for (float weight : share) {
      const float steps = rintf(weight * fine) / 64, error = steps - (nearest(steps) - zero);
      sum += error * error;
    }
    return sum;
  }
};

template <class T, int kBits, int kLanes>
__device__ IntegerGrid<kBits> choose_grid(const float (&share)[kShare]) {
  using Grid = IntegerGrid<kBits>;
  float high = QGEMM_MIN_AMAX, depth = 0;  // how far the group reaches below zero
#pragma unroll
  for (float weight : share) high = fmaxf(high, weight), depth = fmaxf(depth, -weight);
  high = largest_among(kLanes, high), depth = largest_among(kLanes, depth);
  const float above = __fmul_rn(high, 0.5f), below = __fmul_rn(depth, 0.5f);  // never fused

  constexpr int kCentred = (kBits == 4 ? sizeof(kInt4Reaches) : sizeof(kInt8Reaches)) / 4;
  Grid best = {};
  float first = 0, least = INFINITY;
#pragma unroll 1
  for (int index = 0; index < kCentred + 2; ++index) {
    Grid grid;
    if (index < kCentred) {
      const float reach = (kBits == 4 ? kInt4Reaches : kInt8Reaches)[index];
      grid.scale = round_up_scale<T>((above + below) / (reach / 2));
      grid.zero = Grid::clamp(rintf(-0.5f - (above - below) / grid.scale));
    } else {  // these two recover weights that were symmetric integers
      const bool is_last = index > kCentred;
      grid.scale = round_up_scale<T>(fmaxf(high, depth) / (Grid::kHighest + is_last));
      grid.zero = is_last && high > depth ? -1 : 0;
    }
    if (index == 0) first = grid.scale;
    const float step = grid.scale / first;  // relative, so that no square underflows
    const float error = sum_among(kLanes, grid.squared_error(share)) * (step * step);
    if (error < least) best = grid, least = error;
  }
  return best;
}

template <class T, int kBits, int kGroup>
__global__ void round_to_integers(const qgemm_quantize_weight_args args) {
  wait_for_previous_kernel();
  const GroupShare<T, kGroup> share(args);
  const auto grid = choose_grid<T, kBits, kGroup / kShare>(share.weights);
  share.store(args, grid.scale, [&](float steps) { return grid.nearest(steps); });
  if (share.leads()) args.zeros[share.group] = static_cast<int8_t>(grid.zero);
}

}  // namespace qgemm::pack
