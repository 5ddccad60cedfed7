#pragma once

#include "gemm/plan/problem.h"

namespace qgemm {

// Throws unless it is a Hopper. A small MIG slice may allow a cluster of fewer than kMaxSplits.
Gpu current_gpu(int max_sms);

}  // namespace qgemm
