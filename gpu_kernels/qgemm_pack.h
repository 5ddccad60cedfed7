// The C interface that makes packed weights. The conventions are those of qgemm.h.
//
// qgemm_quantize_weight rounds a weight to values and scales, and qgemm_pack lays those out. Both
// give the bytes of python_api/paddle_qgemm/formats/. Neither takes QGEMM_W4A8_SGLANG.
//
// Values are FP8, or signed integers in int8. QGEMM_MXFP4 and QGEMM_NVFP4 have two e2m1 values in a
// byte, even k in the low nibble, so their rows are half as long and their strides count bytes.
//
// Scales are contiguous: [E, N] for whole channels, [E, T(N), T(K)] for QGEMM_BLOCK_FP8, and
// otherwise [E, N, ceil(K / group)]. In QGEMM_MXFP4 those of a channel differ by powers of two, and
// a NaN makes its group NaN. In QGEMM_NVFP4 they are e4m3 numbers.
#pragma once

#include "qgemm.h"

#ifdef __cplusplus
extern "C" {
#endif

// An array of [E, N, K]. A stride counts elements.
typedef struct {
  const void* data;
  int64_t expert_stride, row_stride, column_stride;
} qgemm_matrices;

typedef struct {
  qgemm_format format;
  int32_t experts, n, k;

  qgemm_matrices weight;
  qgemm_dtype weight_dtype;

  // QGEMM_SPARSE_FP8 keeps the non-zeros, unless one of these two says what to keep.
  int32_t prune;        // the two largest magnitudes of every four; of equal ones, the earlier
  qgemm_matrices mask;  // where these bytes are not zero

  // [E, N, K rounded up to QGEMM_ALIGNMENT]. For QGEMM_FP8 and QGEMM_BLOCK_FP8, these two are the
  // packed weight already.
  void* values;
  float* scales;

  // Set to 1 if a weight is not finite, or more than two of four are kept; otherwise to 0.
  int32_t* refused;

  // As in qgemm_pack_args. The scales of these integers are fp16 numbers for an fp16 weight, and
  // otherwise bf16 numbers.
  int8_t* zeros;
  float* global_scales;
} qgemm_quantize_weight_args;

const char* qgemm_quantize_weight(const qgemm_quantize_weight_args* args, void* stream);

typedef struct {
  qgemm_format format;
  int32_t experts, n, k;

  qgemm_matrices values;
  const float* scales;

  // As qgemm_matmul reads them. QGEMM_FP8 and QGEMM_BLOCK_FP8 get rows of K rounded up to
  // QGEMM_ALIGNMENT; their scales serve as they are, so scales and w_scale may be NULL.
  void* w;
  void* w_meta;
  void* w_scale;
  qgemm_dtype w_scale_dtype;  // one that the format takes; the scales are rounded to it

  // Set to 1 if a value is NaN, a value or zero point is out of range, a sparse weight is not 2:4,
  // or a scale of QGEMM_NVFP4 is no e4m3 number; otherwise to 0. For QGEMM_MXFP4, set to 1 if a
  // scale is infinite, or if that of a group which is not all zeros is not its channel's largest
  // times 2^-14 to 2^0.
  int32_t* refused;

  const int8_t* zeros;         // for the weight-only integers: beside the scales, and signed
  const float* global_scales;  // for QGEMM_NVFP4: [E, N]
} qgemm_pack_args;

const char* qgemm_pack(const qgemm_pack_args* args, void* stream);

#ifdef __cplusplus
}
#endif
