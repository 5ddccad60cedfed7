// The FP8 quantizers' C interface. The conventions are those of qgemm.h.
//
// scale = max(amax, QGEMM_MIN_AMAX) / 448 and code = e4m3(x / scale), in float32, rounded to
// nearest even and saturated. A NaN or an infinity in x makes its dynamic scale NaN or infinite.
#pragma once

#include "qgemm.h"

#ifdef __cplusplus
extern "C" {
#endif

#define QGEMM_MIN_AMAX 1e-30f

typedef enum {
  QGEMM_STATIC_TENSOR,  // reads scale[0]
  QGEMM_PER_TENSOR,
  QGEMM_PER_TOKEN,
  QGEMM_PER_BLOCK,  // 1 x 128
} qgemm_granularity;

typedef struct {
  qgemm_granularity granularity;
  int32_t power_of_two;  // round dynamic scales up to a power of two
  int32_t experts, capacity, k;
  const int32_t* counts;  // NULL, or [experts]: only so many rows of each are read and written

  const void* x;  // [experts, capacity, k]
  qgemm_dtype x_dtype;

  void* q;  // FP8 [experts, capacity, q_pitch]; bytes past K are set to zero
  int64_t q_pitch;
  float* scale;
  int64_t scale_expert_stride, scale_row_stride, scale_block_stride;

  float* workspace;  // QGEMM_PER_TENSOR: QGEMM_QUANTIZE_WORKSPACE values of scratch
} qgemm_quantize_args;

enum { QGEMM_QUANTIZE_WORKSPACE = 2048 };

const char* qgemm_quantize(const qgemm_quantize_args* args, void* stream);

#ifdef __cplusplus
}
#endif
