#pragma once

#include "gemm/kernel/params.h"

namespace qgemm {

// Deals the clusters to the slots that are held here, and a slot's channel tiles to its clusters.
// Run by one whole warp.
template <class Tile>
class SlotScheduler {
 public:
  __device__ explicit SlotScheduler(const Params& p) : p_(p) {
    const int experts[] = {expert_of(p, lane()), expert_of(p, 32 + lane())};
    const unsigned held[] = {__ballot_sync(~0u, experts[0] >= 0),
                             __ballot_sync(~0u, experts[1] >= 0)};
    const unsigned count = __popc(held[0]) + __popc(held[1]),
                   cluster = cute::cluster_id_in_grid().x;
    if (count == 0) return;
    const unsigned rank = cluster % count, below = (1u << lane()) - 1;
    const bool high = rank >= __popc(held[0]);
    const unsigned own_rank =
        high ? __popc(held[0]) + __popc(held[1] & below) : __popc(held[0] & below);
    const int owner = 31 - __clz(__ballot_sync(~0u, own_rank <= rank));
    slot_ = 32 * high + owner;
    expert_ = __shfl_sync(~0u, high ? experts[1] : experts[0], owner);
    tile_ = cluster / count;
    stride_ = (cute::cluster_grid_dims().x - rank + count - 1) / count;
  }

  __device__ static int groups(const Params& p) { return p.args.rows; }

  __device__ static int expert_of(const Params& p, int slot) {
    const int expert = p.args.ids.expert(min(slot, p.args.rows - 1));
    return slot < p.args.rows ? expert : -1;
  }

  __device__ Work next() {
    if (tile_ >= p_.channel_tiles) return {};
    const Work work = {expert_, slot_, 1, tile_ * Tile::kChannels};
    tile_ += stride_;
    return work;
  }

 private:
  const Params& p_;
  int slot_ = 0, expert_ = 0, tile_ = INT32_MAX, stride_ = 0;
};

}  // namespace qgemm
