// The C interface of a linear layer. The conventions are those of qgemm.h.
#pragma once

#include "qgemm.h"

#ifdef __cplusplus
extern "C" {
#endif

// out = x weight^T + bias. x is first made what the format takes: FP8 with a scale for each row or
// each 1 x 128, or 16 bits, which are bf16 if x is FP32. Without batch_invariant, up to 16 rows of
// 16 bits may be multiplied as they are in any format.
typedef struct {
  int32_t rows, n, k;
  const void* x;  // [rows, k]
  qgemm_dtype x_dtype;
  qgemm_projection weight;  // of one expert
  void* out;                // [rows, n] of x_dtype; an FP32 result has been rounded to bf16

  void* workspace;  // aligned to 16 bytes; a call leaves nothing in it
  int64_t workspace_bytes;

  int32_t fast_sum, batch_invariant;  // as for a GEMM
  int32_t max_sms;                    // as in qgemm_plan
} qgemm_linear_args;

// The scratch memory that qgemm_linear needs, which is often none for a weight-only format. It
// depends on x's alignment, but follows no pointer and needs no GPU.
const char* qgemm_linear_workspace_bytes(const qgemm_linear_args* args, int64_t* bytes);

const char* qgemm_linear(const qgemm_linear_args* args, void* stream);

#ifdef __cplusplus
}
#endif
