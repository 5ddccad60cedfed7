// Slots, their ids, and the bounds that every user of a routing table keeps.
#pragma once

#include "qgemm.h"
#include "status.h"

namespace qgemm {

inline void check_slots(int64_t tokens, int64_t top_k) {
  require(tokens >= 0 && top_k >= 0 && tokens <= QGEMM_MAX_ROWS && tokens * top_k <= QGEMM_MAX_ROWS,
          "tokens * top_k must be from 0 to QGEMM_MAX_ROWS");
}

// False for -1, and for whatever else a table on the device holds that is outside the buffers.
__device__ inline bool is_row(int row, int slots) { return unsigned(row) < unsigned(slots); }

// The expert that each slot has chosen.
struct Ids {
  const void* data;
  int bytes, first_expert, experts;

  // Counted from the first that is held here; -1 for any other id. The load skips the L1, so it may
  // come before a kernel's wait.
  __device__ int expert(int slot) const {
    const int64_t id = bytes == 4 ? __ldcg(static_cast<const int32_t*>(data) + slot)
                                  : __ldcg(static_cast<const int64_t*>(data) + slot);
    return uint64_t(id) - first_expert < uint64_t(experts) ? id - first_expert : -1;
  }
};

inline void check_ids(const Ids& ids) {
  require(ids.first_expert >= 0 && ids.experts > 0 && ids.experts <= QGEMM_MAX_EXPERTS &&
              ids.first_expert <= INT32_MAX - ids.experts,
          "experts must be from 1 to QGEMM_MAX_EXPERTS, and their ids from 0 to INT32_MAX - 1");
  require(ids.bytes == 4 || ids.bytes == 8, "id_bytes must be 4 or 8");
}

}  // namespace qgemm
