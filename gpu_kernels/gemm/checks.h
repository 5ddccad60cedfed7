// What the C interface refuses of a GEMM's arguments.
#pragma once

#include "qgemm_moe.h"

namespace qgemm {

// All that a plan depends on. It follows no pointer.
void check_sizes(const qgemm_matmul_args& args);

// The rest, for a GEMM that has any output.
void check_operands(const qgemm_matmul_args& args);

void check_weight(const qgemm_projection& weight, int n, int k);

void check_wish(const qgemm_plan& wish);

}  // namespace qgemm
