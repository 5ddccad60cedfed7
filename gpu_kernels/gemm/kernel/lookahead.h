// The first weights of a later GEMM, which lookahead.cuh pulls into the L2 so that memory does not
// idle between launches.
#pragma once

#include <cstdint>

namespace qgemm {

// The start of each of a weight's arrays, for the first few experts that have rows. That is the
// order in which a GEMM reads them.
struct Lookahead {
  struct Array {
    const uint8_t* data;
    int64_t expert_bytes;
    int bytes;  // of each expert; a multiple of 16
  };

  Array arrays[2];
  int experts;  // 0 for no lookahead
};

}  // namespace qgemm
