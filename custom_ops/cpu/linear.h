#pragma once

#include "qgemm_linear.h"

namespace qgemm::cpu {

// qgemm_linear on host memory. It needs no workspace.
void linear(const qgemm_linear_args& args);

}  // namespace qgemm::cpu
