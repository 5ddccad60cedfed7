// The steps of an unfused SwiGLU block, which static models saved by earlier releases name. They
// are for custom_ops/saved_models/ alone, which has checked their arguments.
#pragma once

#include "moe/step_arguments.h"

namespace qgemm {

// Each token is read once, and written to each of its rows.
struct SortArgs {
  qgemm_quantize_args quantize;  // x is [1, tokens, k]; q and scale have tokens * top_k rows
  const int32_t* rows;           // [tokens, top_k]
  int32_t top_k;
};

}  // namespace qgemm

extern "C" {

const char* qgemm_saved_dispatch(const qgemm::RouteArgs* route, const qgemm::SortArgs* sort,
                                 void* stream);

// Quantizes silu(gate) * up. x is bf16 [1, capacity, 2 k], gate first.
const char* qgemm_saved_swiglu(const qgemm_quantize_args* args, void* stream);

const char* qgemm_saved_combine(const qgemm::CombineArgs* args, void* stream);
}
