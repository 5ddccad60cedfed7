// The steps of an unfused SwiGLU block, which static models saved by earlier releases name. They
// are for custom_ops/saved_models/ alone, which has checked their arguments.
#pragma once

#include "moe/step_arguments.h"

extern "C" {

const char* qgemm_saved_dispatch(const qgemm::RouteArgs* route, const qgemm::SortArgs* sort,
                                 void* stream);

// Quantizes silu(gate) * up. x is bf16 [1, capacity, 2 k], gate first.
const char* qgemm_saved_swiglu(const qgemm_quantize_args* args, void* stream);

const char* qgemm_saved_combine(const qgemm::CombineArgs* args, void* stream);
}
