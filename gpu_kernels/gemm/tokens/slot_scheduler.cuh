// Deals the clusters to the slots that are held here, and a slot's channel tiles to its clusters.
#pragma once

#include "gemm/kernel/ring.cuh"

namespace qgemm {

// A CTA's work: every `stride`-th channel tile of one slot, from `tile` on.
struct alignas(16) SlotShare {
  int slot, expert, tile, stride;
};

template <class Tile>
class SlotScheduler {
 public:
  // All of a CTA's warps make one, and only one of them reads the ids. The L2 answers the requests
  // for a line one by one, so those of every warp in the grid would take microseconds.
  __device__ SlotScheduler(const Params& p, Tile& shared, bool reads_ids) : p_(p) {
    if (reads_ids) {
      p.args.rows <= 32 ? deal<1>(p, shared.share) : deal<kMostSlots / 32>(p, shared.share);
      warp_arrive(&shared.share_ready);
    }
    await_phase(&shared.share_ready, 0);
    share_ = shared.share;
    share_.tile = uniform(share_.tile), share_.stride = uniform(share_.stride);
  }

  __device__ static int groups(const Params& p) { return p.args.rows; }

  __device__ static int expert_of(const Params& p, int slot) { return p.args.ids.expert(slot); }

  __device__ Work next() {
    if (share_.tile >= p_.channel_tiles) return {};
    const Work work = {share_.expert, share_.slot, 1, share_.tile * Tile::kChannels};
    share_.tile += share_.stride;
    return work;
  }

 private:
  // A round has a slot for every lane.
  template <int kRounds>
  __device__ static void deal(const Params& p, SlotShare& share) {
    int experts[kRounds];
    p.args.ids.read_by_warp(p.args.rows, experts);
    unsigned count = 0;
#pragma unroll
    for (const int expert : experts) count += expert >= 0;
    count = __reduce_add_sync(~0u, count);
    if (count == 0) {
      if (lane() == 0) share.tile = p.channel_tiles;
      return;
    }
    const unsigned cluster = cute::cluster_id_in_grid().x, rank = cluster % count;
    const int tile = cluster / count;
    const int stride = (cute::cluster_grid_dims().x - rank + count - 1) / count;
    // This cluster's slot is the held one that has `rank` others before it.
    unsigned before = 0;
#pragma unroll
    for (int i = 0; i < kRounds && before <= rank; ++i) {
      const unsigned held = __ballot_sync(~0u, experts[i] >= 0);
      if (experts[i] >= 0 && before + __popc(held & ((1u << lane()) - 1)) == rank)
        share = {32 * i + lane(), experts[i], tile, stride};
      before += __popc(held);
    }
  }

  const Params& p_;
  SlotShare share_;
};

}  // namespace qgemm
