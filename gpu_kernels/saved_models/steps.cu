#include "launch.cuh"
#include "moe/steps.h"
#include "saved_models/steps.h"

using namespace qgemm;

const char* qgemm_saved_dispatch(const RouteArgs* routing, const SortArgs* sort, void* stream) {
  return report([&] {
    require_hopper();
    // With no slots the sort launches nothing, and so the routing is the call's last kernel.
    route({*routing, routing->slots > 0}, stream);
    sort_tokens(by_rows(sort->quantize), sort->rows, sort->top_k, stream);
  });
}

const char* qgemm_saved_swiglu(const qgemm_quantize_args* args, void* stream) {
  return report([&] {
    if (args->capacity == 0) return;
    require_hopper();
    make_operand({by_rows(*args), Ready::kAfterPrevious, true, Activation::of(QGEMM_SWIGLU, 0)},
                 stream);
  });
}

const char* qgemm_saved_combine(const CombineArgs* args, void* stream) {
  return report([&] {
    if (args->tokens == 0 || args->n == 0) return;
    require_hopper();
    combine({*args}, stream);
  });
}
