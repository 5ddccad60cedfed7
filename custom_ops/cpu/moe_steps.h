// A block's routing and its weighted sum on host memory. Where the GPU skips a bad row, these
// raise.
#pragma once

#include "moe/step_arguments.h"

namespace qgemm::cpu {

void route(const RouteArgs& args);
void combine(const CombineArgs& args);

}  // namespace qgemm::cpu
