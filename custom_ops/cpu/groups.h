// Any grouping as a list of runs of rows. Where the GPU clamps a bad group size, this raises.
#pragma once

#include <vector>

#include "qgemm.h"

namespace qgemm::cpu {

struct Group {
  int64_t expert, first_row, rows;
};

std::vector<Group> list_groups(const qgemm_matmul_args& args);

// Expert e has counts[e] of its `capacity` rows, or all of them if `counts` is null.
std::vector<Group> masked_groups(const int32_t* counts, int64_t experts, int64_t capacity);

}  // namespace qgemm::cpu
