// The steps that only saved models need, on host memory.
#pragma once

#include "saved_models/steps.h"

namespace qgemm::cpu {

void sort_tokens(const SortArgs& args);
void swiglu(const qgemm_quantize_args& args);

}  // namespace qgemm::cpu
