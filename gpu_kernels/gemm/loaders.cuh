// The two warps that fill the operand ring: one with weights and block scales, one with tokens.
#pragma once

#include "gemm/copy.cuh"
#include "gemm/split_k.cuh"
#include "gemm/tile.cuh"
#include "launch.cuh"

namespace qgemm {

template <class Tile, class Copy>
__device__ __forceinline__ void fetch_weights(const Params& p, const Work& work, int block,
                                              Copy& copy) {
#pragma unroll
  for (int i = 0; i < Tile::kWeightBlocks; ++i) {
    // A second block past N repeats the first, so that no consumer multiplies stale bytes.
    const int first = unsigned(work.first_channel) / Tile::Format::kBlockChannels;
    const int n = i == 0 ? first : min(first + i, p.n_blocks - 1);
    Tile::Format::fetch(p, {work.expert, n, block}, i * Tile::Format::kBlockBytes, copy);
  }
}

// This keeps memory busy across the gap between two launches.
template <class Tile>
__device__ __forceinline__ void prefetch_weights(const Params& p, const Work& work) {
  if (p.plan.prefetch_blocks == 0 || work.first_row > 0 || !cute::elect_one_sync()) return;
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
  wait_for_previous_kernel();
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

template <class Tile>
__device__ __forceinline__ void load_tokens(const Params& p, const Work& work, Ring& ring,
                                            Tile& shared) {
  const auto [begin, end] = own_blocks(p);
  // The last chunk may run into the next group. Those tokens' accumulators are never stored.
  const unsigned chunks = ceil_div(work.rows, kChunkRows);
  wait_for_previous_kernel();
#pragma unroll 1
  for (int block = begin; block < end; ++block, ring.advance()) {
    ring.await_empty();
    if (!cute::elect_one_sync()) continue;
    shared.rows[ring.index()] = work.rows;
    StageCopy copy(ring, false);
    unsigned left = chunks;
#pragma unroll 1
    do {  // the largest box that fits, at the end of what is left
      const int map = 31 - __clz(left);
      left ^= 1 << map;
      copy.box(Tile::kTokensOffset + left * kChunkRows * kRowBytes, kChunkRows * kRowBytes << map,
               p.tokens[map], 0, work.first_row + left * kChunkRows, block * kBlockK);
    } while (left);
    copy.commit();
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
