// The two warps that fill the operand ring: one with weights, one with tokens.
#pragma once

#include "gemm/copy.cuh"
#include "gemm/split_k.cuh"
#include "gemm/tile.cuh"

namespace qgemm {

template <class Tile, class Copy>
__device__ __forceinline__ void fetch_weights(const Params& p, const Work& work, int block,
                                              Copy& copy) {
#pragma unroll
  for (int i = 0; i < Tile::kWeightTiles; ++i) {
    // A tile past N repeats the last one, so that no consumer multiplies stale bytes.
    const int tile = min(work.first_channel / kBlock + i, p.n_tiles - 1);
    Tile::Format::fetch(p, {work.expert, tile, block}, i * Tile::Format::kTileBytes, copy);
  }
}

// Keeps memory busy across the gap between two launches.
template <class Tile>
__device__ __forceinline__ void prefetch_weights(const Params& p, const Work& work) {
  if (work.rows == 0 || work.first_row > 0 || !cute::elect_one_sync()) return;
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
#pragma unroll 1
  for (int block = begin; block < end; ++block, ring.advance()) {
    ring.await_empty();
    if (!cute::elect_one_sync()) continue;
    StageCopy copy(ring, p.plan.stream_weights);
    fetch_weights<Tile>(p, work, block, copy);
    copy.commit();
  }
}

template <class Tile>
__device__ __forceinline__ void load_tokens(const Params& p, const Work& work, Ring& ring,
                                            Tile& shared) {
  const auto [begin, end] = own_blocks(p);
  // The last chunk may run into the next group. Those tokens' sums are never stored.
  const int chunks = ceil_div(work.rows, kChunk);
  typename Tile::ScaleLoader scales(p, work, begin);
#pragma unroll 1
  for (int block = begin; block < end; ++block, ring.advance()) {
    ring.await_empty();
    if (cute::elect_one_sync()) {
      shared.rows[ring.index()] = work.rows;
      StageCopy copy(ring, false);
#pragma unroll
      for (int map = 0; map < kTokenMaps && kChunk << map <= Tile::kMaxRows; ++map) {
        if (!(chunks >> map & 1)) continue;
        const int row = (chunks & ((1 << map) - 1)) * kChunk;
        copy.box(Tile::kTokensOffset + row * kBlock, (kChunk << map) * kBlock, p.tokens[map], 0,
                 work.first_row + row, block * kBlock);
      }
      copy.commit();
    }
    scales.load_next(reinterpret_cast<float*>(ring.buffer() + Tile::kScalesOffset), ring.full());
  }
}

// A stage fills when both loaders, and every lane that copies block scales, have arrived.
template <class Tile>
constexpr int kStageArrivals = 2 + (Tile::kBlockScales ? 32 : 0);

// Tells the consumers to stop, with a stage that holds no rows.
template <class Tile>
__device__ __forceinline__ void post_end_of_work(const Ring& ring, Tile& shared) {
  ring.await_empty();
  if (!cute::elect_one_sync()) return;
  shared.rows[ring.index()] = 0;
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0], %1;" ::"r"(
                   cute::cast_smem_ptr_to_uint(ring.full())),
               "n"(kStageArrivals<Tile>)
               : "memory");
}

}  // namespace qgemm
