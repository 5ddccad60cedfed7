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
    return held(bytes == 4 ? load<int32_t>(slot) : load<int64_t>(slot));
  }

  // The same for slots 32 i + lane, with all the loads in flight at once. -1 from `slots` on.
  template <int kCount>
  __device__ void read_by_warp(int slots, int (&own)[kCount]) const {
    bytes == 4 ? read_as<int32_t>(slots, own) : read_as<int64_t>(slots, own);
  }

 private:
  template <class Id>
  __device__ Id load(int slot) const {
    return __ldcg(static_cast<const Id*>(data) + slot);
  }

  __device__ int held(int64_t id) const {
    return uint64_t(id) - first_expert < uint64_t(experts) ? id - first_expert : -1;
  }

  template <class Id, int kCount>
  __device__ void read_as(int slots, int (&own)[kCount]) const {
    Id ids[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int slot = 32 * i + threadIdx.x % 32;
      ids[i] = slot < slots ? load<Id>(slot) : -1;
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) own[i] = held(ids[i]);
  }
};

inline void check_ids(const Ids& ids) {
  require(ids.first_expert >= 0 && ids.experts > 0 && ids.experts <= QGEMM_MAX_EXPERTS &&
              ids.first_expert <= INT32_MAX - ids.experts,
          "experts must be from 1 to QGEMM_MAX_EXPERTS, and their ids from 0 to INT32_MAX - 1");
  require(ids.bytes == 4 || ids.bytes == 8, "id_bytes must be 4 or 8");
}

}  // namespace qgemm
