// The short kernels around an MoE block's GEMMs. Their arguments have been checked.
#pragma once

#include <cutlass/fast_math.h>

#include "moe/activation.cuh"
#include "moe/lookahead.cuh"
#include "moe/slots.cuh"

namespace qgemm {

struct Routing : qgemm_route_args {
  int32_t* source_rows;  // null, or [slots]: the token of each row
  cutlass::FastDivmod by_top_k;
  Lookahead lookahead;
};

void route(const Routing& routing, void* stream);

void gather(const qgemm_gather_args& args, void* stream);

// When a step's input is ready, and so what it may overlap. In each case the step ends after the
// previous kernel does, so that the next needs to wait for this one alone.
enum class Ready {
  kAfterPrevious,  // the first step of a block, which can take nothing for granted
  kCountsNow,      // the counts are settled, and the rows come from the previous kernel
  kNow,            // the previous kernel has waited for the rows, and does not change them
};

// The making of a GEMM's FP8 operand, in time that follows the counts and not the capacity.
struct Operand : qgemm_quantize_args {
  Ready ready;

  bool gated;  // x is bf16 gate and up, of 2 k columns
  Activation activation;

  qgemm_scales x_scale;  // if it has data, x is FP8 with a scale for each 1 x 128
  int64_t x_pitch;
};

void make_operand(const Operand& operand, void* stream);

struct Combination : qgemm_combine_args {
  Ids ids;  // if it has data, a slot's row is its own index, or none if the id is not held here
  bool discards;  // y is scratch of whole lines, which need not be written back once they are read
  bool settled;   // only y comes from the previous kernel
};

void combine(const Combination& combination, void* stream);

}  // namespace qgemm
