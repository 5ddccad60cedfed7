// The C interface of the block's single steps: their checks.
#include "moe/steps.h"
#include "quantize/rows.cuh"

using namespace qgemm;

const char* qgemm_moe_route(const qgemm_route_args* args, void* stream) {
  return report([&] {
    check_slots(args->slots, 1);
    check_ids({args->ids, args->id_bytes, args->first_expert, args->experts});
    require_hopper();
    route({*args}, stream);
  });
}

const char* qgemm_moe_gather(const qgemm_gather_args* args, void* stream) {
  return report([&] {
    check_sizes(args->quantize);
    check_slots(args->quantize.capacity, args->top_k);
    require(args->quantize.experts == 1, "gathering takes one list of tokens: experts must be 1");
    require_hopper();
    gather(*args, stream);
  });
}

const char* qgemm_moe_swiglu(const qgemm_quantize_args* args, void* stream) {
  return report([&] {
    check_sizes(*args);
    require(args->x_dtype == QGEMM_BF16, "SwiGLU takes bf16");
    require(args->granularity == QGEMM_PER_TOKEN || args->granularity == QGEMM_PER_BLOCK,
            "granularity must be QGEMM_PER_TOKEN or QGEMM_PER_BLOCK");
    if (args->experts == 0 || args->capacity == 0) return;
    require_hopper();
    make_operand({*args, Ready::kAfterPrevious, true, Activation::of(QGEMM_SWIGLU, 0)}, stream);
  });
}

const char* qgemm_moe_combine(const qgemm_combine_args* args, void* stream) {
  return report([&] {
    check_slots(args->tokens, args->top_k);
    require(args->n >= 0 && args->n <= QGEMM_MAX_CHANNELS,
            "n must be from 0 to QGEMM_MAX_CHANNELS");
    if (args->tokens == 0 || args->n == 0) return;
    require_hopper();
    combine({*args}, stream);
  });
}
