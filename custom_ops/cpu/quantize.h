#pragma once

#include "qgemm_quantize.h"

namespace qgemm::cpu {

// qgemm_quantize on host memory, bit for bit. It needs no workspace.
void quantize(const qgemm_quantize_args& args);

}  // namespace qgemm::cpu
