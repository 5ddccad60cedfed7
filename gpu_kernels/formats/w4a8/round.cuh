// Rounds a weight to int4, with the search for each group's scale of formats/w4a8.py.
//
// Two candidates may differ only in the last bit of their squared errors, so those are added in
// NumPy's order: four running sums, each over every fourth weight. A thread stands for one of the
// sums. The _rn intrinsics keep the compiler from fusing a product into a sum.
#pragma once

#include "pack/rounding.cuh"

namespace qgemm::pack {

constexpr int kThreadsPerGroup = kBlock / kShare;

// How many steps from zero a group's largest magnitude may lie.
__constant__ const float kReaches[] = {7, 7.25, 7.5, 7.75, 8,  8.25, 8.5, 8.75,
                                       9, 9.25, 9.5, 9.75, 10, 10.5, 11,  12};

__device__ inline float nearest_int4(float steps) { return fminf(fmaxf(rintf(steps), -8), 7); }

// In steps of `scale`. NumPy takes each four terms of a sum from last to first.
__device__ inline float squared_error(const float (&share)[kShare], float scale) {
  float sum = 0;
#pragma unroll
  for (int i = 0; i < kShare; ++i) {
    const float steps = share[i ^ 3] / scale, error = __fsub_rn(steps, nearest_int4(steps));
    sum = __fadd_rn(sum, __fmul_rn(error, error));
  }
  return sum_among(kThreadsPerGroup, sum);
}

// The scale's sign sends the group's extreme weight towards -8, the longer end of the range.
__device__ inline float choose_scale(const float (&share)[kShare]) {
  float high = share[0], low = share[0];
#pragma unroll
  for (float weight : share) high = fmaxf(high, weight), low = fminf(low, weight);
  high = largest_among(kThreadsPerGroup, high), low = -largest_among(kThreadsPerGroup, -low);
  const float amax = fmaxf(fmaxf(high, -low), QGEMM_MIN_AMAX), extreme = high > -low ? -amax : amax;

  float best = 0, least = INFINITY;
#pragma unroll 1
  for (float reach : kReaches) {
    const float scale = __bfloat162float(__float2bfloat16_rn(extreme / reach));
    const float step = scale / amax;  // relative, so that no square underflows
    const float error = __fmul_rn(squared_error(share, scale), __fmul_rn(step, step));
    if (error < least) best = scale, least = error;
  }
  return best;
}

template <class T>
__global__ void round_to_int4(const qgemm_quantize_weight_args args) {
  wait_for_previous_kernel();
  const GroupShare<T, kBlock> share(args);
  share.store(args, choose_scale(share.weights), [](float steps) { return nearest_int4(steps); });
}

}  // namespace qgemm::pack
