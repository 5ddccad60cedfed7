// The warp that fills the operand ring with weights and block scales.
#pragma once

#include "gemm/kernel/copy.cuh"
#include "gemm/kernel/split_k.cuh"
#include "gemm/kernel/tile.cuh"
#include "launch.cuh"

namespace qgemm {

template <class Tile, class Copy>
__device__ __forceinline__ void fetch_weights(const Params& p, const Work& work, int block,
                                              Copy& copy) {
#pragma unroll
  for (int i = 0; i < Tile::kWeightBlocks; ++i) {
    constexpr int kChannels = Tile::Format::kBlockChannels;
    // A block of any width may start anywhere, so its place is counted in channels.
    const unsigned first = unsigned(work.first_channel) / (Tile::kAnyWidth ? 1 : kChannels);
    const int n = Tile::template weight_block<kChannels>(p, first, i);
    Tile::Format::fetch(p, {work.expert, n, block}, i * Tile::Format::kBlockBytes, copy);
  }
}

// Whether the weight loader needs nothing of the previous kernel's. Block scales are the tokens'.
template <class Tile>
__device__ inline bool loads_weights_early(const Params& p) {
  return p.args.settled && (!Tile::kBlockScales || Tile::kFusion == Fusion::kBySlot);
}

// This keeps memory busy across the gap between two launches.
template <class Tile>
__device__ __forceinline__ void prefetch_weights(const Params& p, const Work& work) {
  const bool shares_weights = p.args.grouping == QGEMM_DENSE && work.first_row > 0;
  if (shares_weights || loads_weights_early<Tile>(p) || !cute::elect_one_sync()) return;
  const auto [begin, end] = own_blocks(p);
  L2Prefetch prefetch;
#pragma unroll 1
  for (int block = begin; block < min(end, begin + p.plan.prefetch_blocks); ++block) {
    fetch_weights<Tile>(p, work, block, prefetch);
  }
}

template <class Tile>
__device__ __forceinline__ void load_weights(const Params& p, const Work& work, Ring& ring) {
  const auto [begin, end] = own_blocks(p);
  typename Tile::ScaleLoader scales(p, work, begin);
  if (!loads_weights_early<Tile>(p)) wait_for_previous_kernel();
#pragma unroll 1
  for (int block = begin; block < end; ++block, ring.advance()) {
    ring.await_empty();
    if (cute::elect_one_sync()) {
      StageCopy copy(ring, p.plan.stream_weights);
      fetch_weights<Tile>(p, work, block, copy);
      copy.commit();
    }
    scales.load_next(reinterpret_cast<float*>(ring.buffer() + Tile::kScalesOffset), ring.full());
  }
}

}  // namespace qgemm
