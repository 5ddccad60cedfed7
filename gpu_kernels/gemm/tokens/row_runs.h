#pragma once

#include <cstdint>

namespace qgemm {

// Cuts `index` into runs of equal values. Writes their number to runs[0], then each one's first
// row, then `rows`.
void find_row_runs(const int32_t* index, int rows, int32_t* runs, void* stream);

}  // namespace qgemm
