// The arithmetic of qgemm_quantize.h: from values to a scale, and from both to codes.
#pragma once

#include <cuda_fp8.h>

#include "qgemm_quantize.h"
#include "quantize/vector.cuh"

namespace qgemm {

// The bits of |x|. As integers they sort like the values, with NaN on top, where fmaxf would drop
// it.
using Magnitude = uint32_t;

__device__ inline Magnitude magnitude(float x) { return __float_as_uint(x) & 0x7fffffff; }

template <class T>
__device__ Magnitude amax_of(const Vector<T>& x) {
  uint32_t amax = 0;
  if constexpr (sizeof(T) == 4) {
#pragma unroll
    for (int i = 0; i < kVectorWidth; ++i) amax = max(amax, magnitude(x[i]));
    return amax;
  } else {
#pragma unroll
    for (uint32_t pair : x.words) amax = __vmaxu2(amax, pair & 0x7fff7fff);
    const Vector<T> pair = {{amax}};
    return max(magnitude(pair[0]), magnitude(pair[1]));
  }
}

__device__ inline float dynamic_scale(Magnitude amax, bool power_of_two) {
  constexpr uint32_t kMantissa = 0x7fffff;
  const float scale = __uint_as_float(max(amax, magnitude(QGEMM_MIN_AMAX))) / 448.0f;
  if (!power_of_two || isnan(scale)) return scale;
  return __uint_as_float((__float_as_uint(scale) + kMantissa) & ~kMantissa);
}

// Gives the codes of true division, for one reciprocal a scale and no branch a value.
//
// A product with the rounded reciprocal, corrected once by its residual, is the correctly rounded
// quotient as long as nothing underflows. So extreme scales are first moved towards 1.
class Encoder {
 public:
  __device__ explicit Encoder(float scale) {
    const float size = fabsf(scale);
    shift_ = copysignf(size < 0x1p-60f ? 0x1p64f : size > 0x1p60f ? 0x1p-64f : 1.0f, scale);
    divisor_ = scale * shift_;
    reciprocal_ = __frcp_rn(divisor_);
  }

  template <class T>
  __device__ Vector<uint8_t> operator()(const Vector<T>& x) const {
    return {{encode(x[0], x[1], x[2], x[3]), encode(x[4], x[5], x[6], x[7])}};
  }

 private:
  __device__ float divide(float x) const {
    const float dividend = __fmul_rn(x, shift_), estimate = __fmul_rn(dividend, reciprocal_);
    const float excess = fmaf(estimate, divisor_, -dividend);  // this way round, -0 stays -0
    return isfinite(excess) ? fmaf(-excess, reciprocal_, estimate) : estimate;
  }

  __device__ uint32_t encode(float a, float b, float c, float d) const {
    return __nv_fp8x4_e4m3(float4{divide(a), divide(b), divide(c), divide(d)}).__x;
  }

  float shift_, divisor_, reciprocal_;
};

}  // namespace qgemm
