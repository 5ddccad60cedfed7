#pragma once

#include "qgemm_moe.h"

namespace qgemm::cpu {

// qgemm_moe on host memory. It needs no workspace, and raises where the GPU clamps a bad count.
// Gate and up are rounded to bfloat16, the activation to FP8, and down's rows to 16 bits.
void moe(const qgemm_moe_args& args);

}  // namespace qgemm::cpu
