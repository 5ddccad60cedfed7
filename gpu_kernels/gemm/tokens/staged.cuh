// The warp that fills the operand ring with tokens, and tells the consumers each tile's height.
#pragma once

#include "gemm/kernel/copy.cuh"
#include "gemm/kernel/scheduler.cuh"
#include "gemm/kernel/split_k.cuh"
#include "gemm/kernel/tile.cuh"
#include "launch.cuh"

namespace qgemm {

// A stage's block scales are its weight blocks', repeated for every lane, and then the tokens'.
constexpr int kFirstTokenScale = 32;

// A tile's first stage tells the consumers its rows. The loader's arrival there publishes them.
template <class Tile>
__device__ __forceinline__ void post_height(const Work& work, const Ring& ring, Tile& shared) {
  ring.await_empty();
  if (cute::elect_one_sync()) shared.rows[ring.index()] = work.rows;
}

// The usual source of tokens: rows of which each stage brings its own K block. The other is in
// resident.cuh.
struct StagedTokens {
  template <class Tile>
  __device__ static GroupScheduler<Tile> schedule(const Params& p, Tile&, bool /* leads */) {
    return GroupScheduler<Tile>(p);
  }

  // What the consumers do before their first tile, and before each epilogue.
  template <class Tile>
  __device__ static void prepare(const Params&, Tile&) {}
  template <class Tile, class Accumulators>
  __device__ static void scale(const Tile&, Accumulators&) {}

  template <class Tile>
  __device__ static const uint8_t* block(const Tile&, const uint8_t* stage, int) {
    return stage + Tile::kTokensOffset;
  }

  __device__ static int line_step(const Params& p) { return p.plan.tile_rows * kLineBytes; }

  template <class Tile>
  __device__ static const float* block_scales(const Tile&, const uint8_t* stage, int) {
    return reinterpret_cast<const float*>(stage + Tile::kScalesOffset) + kFirstTokenScale;
  }

  // The last chunk may run into the next group. Those tokens' accumulators are never stored.
  template <class Tile>
  __device__ __forceinline__ static void load(const Params& p, const Work& work, Ring& ring,
                                              Tile& shared) {
    constexpr int kChunkBytes = kChunkRows * kLineBytes, kLines = Tile::Mma::kLines;
    const BlockRange blocks = own_blocks(p);
    const unsigned chunks = ceil_div(work.rows, kChunkRows);
    post_height(work, ring, shared);
    wait_for_previous_kernel();
    // With small tiles this loop paces the kernel, so a single box has one of its own.
    const auto for_each_block = [&](auto copy_boxes) {
#pragma unroll 1
      for (int block = blocks.begin; block < blocks.end; ++block, ring.advance()) {
        ring.await_empty();
        if (!cute::elect_one_sync()) continue;
        StageCopy copy(ring, false);
        copy_boxes([&](int map, unsigned first) {
#pragma unroll
          for (int line = 0; line < kLines; ++line) {
            copy.box(Tile::kTokensOffset + line * line_step(p) + first * kChunkBytes,
                     kChunkBytes << map, p.tokens[map], 0, work.first_row + first * kChunkRows,
                     (block * kLines + line) * kLineBytes);
          }
        });
        copy.commit();
      }
    };
    if (__popc(chunks) == 1)
      return for_each_block([map = __ffs(chunks) - 1](auto box) { box(map, 0); });
    for_each_block([&](auto box) {
      unsigned left = chunks;
#pragma unroll 1
      do {  // the largest box that fits, at the end of what is left
        const int map = 31 - __clz(left);
        left ^= 1 << map;
        box(map, left);
      } while (left);
    });
  }
};

// A stage fills when both loaders have arrived, and every lane that copies block scales or gathers.
template <class Tile>
__device__ inline int stage_arrivals(const Params& p) {
  return 2 + (Tile::kBlockScales ? 32 : 0) + (p.args.source_rows ? 32 : 0);
}

// Tells the consumers to stop, with a stage that holds no rows.
template <class Tile>
__device__ __forceinline__ void post_end_of_work(const Params& p, const Ring& ring, Tile& shared) {
  post_height({}, ring, shared);
  if (!cute::elect_one_sync()) return;
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0], %1;" ::"r"(
                   cute::cast_smem_ptr_to_uint(ring.full())),
               "r"(stage_arrivals<Tile>(p))
               : "memory");
}

}  // namespace qgemm
