#pragma once

#include "qgemm.h"

namespace qgemm::cpu {

// qgemm_matmul on host memory, with no rule on alignment. It always sums in float32, in an order
// that the other rows and the number of threads do not change.
void matmul(const qgemm_matmul_args& args);

}  // namespace qgemm::cpu
