// The short kernels around an MoE block's GEMMs. Their arguments have been checked.
#pragma once

#include <cutlass/fast_math.h>

#include "gemm/epilogue/activation.cuh"
#include "gemm/kernel/lookahead.h"
#include "gemm/tokens/slots.cuh"
#include "moe/step_arguments.h"
#include "quantize/encoding.h"

namespace qgemm {

struct Routing : RouteArgs {
  bool followed;         // by another kernel of the same call
  int32_t* source_rows;  // null, or [slots]: the token of each row
  cutlass::FastDivmod by_top_k;
  Lookahead lookahead;
};

void route(const Routing& routing, void* stream);

// Each token is read once, and written to each of its `rows`, which are [tokens, top_k].
void sort_tokens(const Encoding& encoding, const int32_t* rows, int top_k, void* stream);

// When a step's input is ready, and so what it may overlap. In each case the step ends after the
// previous kernel does, so that the next needs to wait for this one alone.
enum class Ready {
  kAfterPrevious,  // the first step of a block, which can take nothing for granted
  kCountsNow,      // the counts are settled, and the rows come from the previous kernel
  kNow,            // the previous kernel has waited for the rows, and does not change them
};

// The making of a GEMM's operand, in time that follows the counts and not the capacity.
struct Operand : Encoding {
  Ready ready;

  bool gated;  // x is bf16 gate and up, of 2 k columns
  Activation activation;

  qgemm_scales x_scale;  // if it has data, x is FP8; a scale for a whole row is left to the GEMM
  int64_t x_pitch;
};

void make_operand(const Operand& operand, void* stream);

struct Combination : CombineArgs {
  Ids ids;  // if it has data, a slot's row is its own index, or none if the id is not held here
  bool discards;  // y is scratch of whole lines, which need not be written back once they are read
  bool settled;   // only y comes from the previous kernel
};

void combine(const Combination& combination, void* stream);

}  // namespace qgemm
