// What the short steps of a block are given. It is plain C++, so the CPU path takes the same.
#pragma once

#include "qgemm_quantize.h"

namespace qgemm {

struct RouteArgs {
  int32_t slots;                  // tokens * top_k
  int32_t first_expert, experts;  // the range of ids that is held here
  const void* ids;                // [slots]
  int32_t id_bytes;               // 4 or 8

  int32_t* offsets;  // [experts + 1]
  int32_t* rows;     // [slots]: sorted by expert, then by slot; -1 for an id outside the range
};

// out[t] is the sum of weights[t, j] * y[rows[t, j]] in FP32, in the order of j. A slot with no row
// adds nothing, whatever its weight.
struct CombineArgs {
  int32_t tokens, top_k, n;
  const void* y;        // bf16 [tokens * top_k, n]
  const int32_t* rows;  // [tokens, top_k]; null gives each slot the row of its own index
  const void* weights;  // [tokens, top_k], or null for ones
  qgemm_dtype weights_dtype;

  void* out;  // [tokens, n]
  qgemm_dtype out_dtype;
};

}  // namespace qgemm
