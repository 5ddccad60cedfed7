// The C interface of a mixture of experts. The conventions are those of qgemm.h.
//
// A slot is one of a token's top_k choices. Routing gives each slot a row of the GEMMs' operands,
// which hold tokens * top_k rows, grouped by QGEMM_OFFSETS.
#pragma once

#include "qgemm_quantize.h"

#ifdef __cplusplus
extern "C" {
#endif

// With g = min(gate, limit) and u = clamp(up, -limit, limit):
typedef enum {
  QGEMM_SWIGLU,      // g * sigmoid(g) * u
  QGEMM_SWIGLU_OAI,  // g * sigmoid(1.702 g) * (u + 1), as in gpt-oss
  QGEMM_GEGLU_TANH,  // gelu(g) * u, with the tanh form of GELU
} qgemm_activation;

// An expert is down(activation(gate_up(x))). Each projection's input is what its format takes: FP8
// with a scale for each row or each 1 x 128, or 16 bits. Those are bf16 unless they are an fp16 x.
//
// Routed, with `ids`: out[t] is the sum of weights[t, j] * expert ids[t, j] of x[t], in FP32 and in
// the order of j. An id outside the range adds nothing.
// Masked, with `counts`: x and out are [experts, tokens / experts, hidden], and expert e maps its
// first counts[e] rows. The other rows of out are left as they are.
typedef struct {
  int32_t tokens, hidden, inner;
  int32_t first_expert, experts;  // the range of ids that is held here
  // Hints, or 0. Routed: the experts that the router chooses among, on all GPUs. Masked: the rows
  // that one expert really has.
  int32_t total_experts, expected_rows;

  // [tokens, hidden] of x_dtype; or, with x_scale, FP8 [tokens, x_pitch], aligned as a GEMM's `a`.
  const void* x;
  qgemm_dtype x_dtype;
  int64_t x_pitch;
  // As a GEMM's a_scale. A block_stride of 0 is a scale for each token, and any other for each
  // 1 x 128. An FP8 format that takes no such blocks has the rows rounded again, to a power-of-two
  // scale. A weight-only format gets their products in bf16, which are exact for powers of two.
  qgemm_scales x_scale;

  int32_t top_k;
  const void* ids;      // [tokens, top_k]
  int32_t id_bytes;     // 4 or 8
  const void* weights;  // [tokens, top_k]
  qgemm_dtype weights_dtype;
  const int32_t* counts;  // [experts]

  qgemm_projection gate_up;  // [experts, 2 inner, hidden], gate first
  qgemm_projection down;     // [experts, hidden, inner]
  qgemm_activation activation;
  float limit;  // 0 for none

  void* out;              // [tokens, hidden]
  qgemm_dtype out_dtype;  // bf16 or fp16 if masked

  void* workspace;  // aligned to 16 bytes; a call leaves nothing in it
  int64_t workspace_bytes;

  int32_t fast_sum, batch_invariant;  // as for a GEMM
  int32_t max_sms;                    // as in qgemm_plan
} qgemm_moe_args;

// The scratch memory that qgemm_moe needs. It asks only whether pointers are NULL, and needs no
// GPU.
const char* qgemm_moe_workspace_bytes(const qgemm_moe_args* args, int64_t* bytes);

const char* qgemm_moe(const qgemm_moe_args* args, void* stream);

#ifdef __cplusplus
}
#endif
