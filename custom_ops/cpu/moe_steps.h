// The unfused steps of qgemm_moe.h on host memory. Where the GPU skips a bad row, these raise.
#pragma once

#include "qgemm_moe.h"

namespace qgemm::cpu {

void route(const qgemm_route_args& args);
void gather(const qgemm_gather_args& args);
void swiglu(const qgemm_quantize_args& args);
void combine(const qgemm_combine_args& args);

}  // namespace qgemm::cpu
