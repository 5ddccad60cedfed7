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

// One weight of every expert. The members are those of qgemm_matmul_args.
typedef struct {
  qgemm_format format;
  const void* w;
  int64_t w_pitch;
  const void* w_meta;
  qgemm_scales w_scale;
  qgemm_dtype w_scale_dtype;

  const void* bias;
  int64_t bias_expert_stride;
  qgemm_dtype bias_dtype;
} qgemm_projection;

// An expert is down(activation(gate_up(x))). Each projection's input is FP8, with a scale for each
// 1 x 128 if its format is QGEMM_BLOCK_FP8, and otherwise for each row.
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
  // 1 x 128. A format that takes no such blocks has the rows rounded again, to a power-of-two
  // scale.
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

  int32_t promote, batch_invariant;  // as for a GEMM
  int32_t max_sms;                   // as in qgemm_plan
} qgemm_moe_args;

// The scratch memory that qgemm_moe needs. It asks only whether pointers are NULL, and needs no
// GPU.
const char* qgemm_moe_workspace_bytes(const qgemm_moe_args* args, int64_t* bytes);

const char* qgemm_moe(const qgemm_moe_args* args, void* stream);

// The steps of an unfused SwiGLU block, for a caller who puts work of their own between them:
//
//   route, gather, qgemm_matmul (gate_up), swiglu, qgemm_matmul (down), combine

typedef struct {
  int32_t slots;                  // tokens * top_k
  int32_t first_expert, experts;  // the range of ids that is held here
  const void* ids;                // [slots]
  int32_t id_bytes;               // 4 or 8

  int32_t* offsets;  // [experts + 1]
  int32_t* rows;     // [slots]: sorted by expert, then by slot; -1 for an id outside the range
} qgemm_route_args;

const char* qgemm_moe_route(const qgemm_route_args* args, void* stream);

// Quantizes each token once, per token or per block, and writes it to each of its rows.
typedef struct {
  qgemm_quantize_args quantize;  // x is [1, tokens, k]; q and scale have tokens * top_k rows
  const int32_t* rows;           // [tokens, top_k]
  int32_t top_k;
} qgemm_gather_args;

const char* qgemm_moe_gather(const qgemm_gather_args* args, void* stream);

// Quantizes silu(gate) * up, per token or per block. x is bf16 [experts, capacity, 2 k], gate
// first. After routing, take one expert and point `counts` at the last offset.
const char* qgemm_moe_swiglu(const qgemm_quantize_args* args, void* stream);

// out[t] is the sum of weights[t, j] * y[rows[t, j]] in FP32, in the order of j. A slot with no row
// adds nothing, whatever its weight.
typedef struct {
  int32_t tokens, top_k, n;
  const void* y;        // bf16 [tokens * top_k, n]
  const int32_t* rows;  // [tokens, top_k]; NULL gives each slot the row of its own index
  const void* weights;  // [tokens, top_k], or NULL for ones
  qgemm_dtype weights_dtype;

  void* out;  // [tokens, n]
  qgemm_dtype out_dtype;
} qgemm_combine_args;

const char* qgemm_moe_combine(const qgemm_combine_args* args, void* stream);

#ifdef __cplusplus
}
#endif
