// The C interface of what surrounds the two GEMMs of a mixture of experts. The conventions are
// those of qgemm.h.
//
//   route, gather, qgemm_matmul (gate_up), swiglu, qgemm_matmul (down), combine
//
// A slot is one of a token's top_k choices. Routing gives each slot a row of the GEMMs' operands,
// which hold tokens * top_k rows, grouped by QGEMM_OFFSETS.
#pragma once

#include "qgemm_quantize.h"

#ifdef __cplusplus
extern "C" {
#endif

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
