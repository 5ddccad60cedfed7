// The bounds that every user of a routing table keeps.
#pragma once

#include "qgemm_moe.h"
#include "status.h"

namespace qgemm {

inline void check_slots(int64_t tokens, int64_t top_k) {
  require(tokens >= 0 && top_k >= 0 && tokens <= QGEMM_MAX_ROWS && tokens * top_k <= QGEMM_MAX_ROWS,
          "tokens * top_k must be from 0 to QGEMM_MAX_ROWS");
}

// False for -1, and for whatever else a table on the device holds that is outside the buffers.
__device__ inline bool is_row(int row, int slots) { return unsigned(row) < unsigned(slots); }

}  // namespace qgemm
