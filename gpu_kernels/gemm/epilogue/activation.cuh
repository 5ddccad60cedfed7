// The experts' activation, as one formula whose constants make it each qgemm_activation.
#pragma once

#include <cmath>

#include "qgemm_moe.h"
#include "quantize/vector.cuh"

namespace qgemm {

// g * sigmoid(g * (linear + cubic * g^2)) * (u + up_offset), of the clamped gate and up.
struct Activation {
  float limit, linear, cubic, up_offset;
  bool plain;  // SwiGLU with no limit, which needs none of the constants

  static Activation of(qgemm_activation kind, float limit) {
    constexpr float kGelu = 1.5957691216f;  // 2 sqrt(2 / pi), as (1 + tanh z) / 2 is sigmoid(2 z)
    const float bound = limit > 0 ? limit : INFINITY;
    // Adding -0 changes no bit, so both ways to SwiGLU agree.
    if (kind == QGEMM_SWIGLU) return {bound, 1, 0, -0.f, limit == 0};
    if (kind == QGEMM_SWIGLU_OAI) return {bound, 1.702f, 0, 1, false};
    return {bound, kGelu, 0.044715f * kGelu, -0.f, false};
  }

  template <bool kPlain = false>
  __device__ float apply(float gate, float up) const {
    if constexpr (kPlain) return times_sigmoid(gate, gate) * up;
    gate = at_most(gate, limit);
    up = -at_most(-at_most(up, limit), limit);
    return times_sigmoid(gate, gate * fmaf(cubic * gate, gate, linear)) * (up + up_offset);
  }

  __device__ Vector<float> apply(const Vector<nv_bfloat16>& gate,
                                 const Vector<nv_bfloat16>& up) const {
    Vector<float> result;
#pragma unroll
    for (int i = 0; i < kVectorWidth; ++i) result.set(i, apply(gate[i], up[i]));
    return result;
  }

 private:
  // fminf would drop a NaN.
  __device__ static float at_most(float value, float bound) {
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(value) : "f"(bound));
    return value;
  }

  // __expf and __fdividef would add instructions for subnormal results, which FP8 cannot hold.
  __device__ static float times_sigmoid(float value, float z) {
    float power, sigmoid;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(z * -float(M_LOG2E)));
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(sigmoid) : "f"(1 + power));
    return value * sigmoid;
  }
};

}  // namespace qgemm
