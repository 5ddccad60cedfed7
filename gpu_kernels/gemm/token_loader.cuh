// The warp that fills the operand ring with tokens, and tells the consumers each tile's height.
#pragma once

#include "gemm/copy.cuh"
#include "gemm/scheduler.cuh"
#include "gemm/split_k.cuh"
#include "gemm/tile.cuh"
#include "launch.cuh"

namespace qgemm {

// A stage's block scales are its weight blocks', repeated for every lane, and then the tokens'.
constexpr int kFirstTokenScale = 32;

// The usual source of tokens: FP8 rows, of which each stage brings its own K block. The other is in
// by_slot.cuh.
struct StagedTokens {
  template <class Tile>
  using Scheduler = GroupScheduler<Tile>;

  // What the consumers do before their first tile, and before each epilogue.
  template <class Tile>
  __device__ static void prepare(const Params&, Tile&) {}
  template <class Tile, class Accumulators>
  __device__ static void scale(const Tile&, Accumulators&) {}

  template <class Tile>
  __device__ static const uint8_t* block(const Tile&, const uint8_t* stage, int) {
    return stage + Tile::kTokensOffset;
  }

  template <class Tile>
  __device__ static const float* block_scales(const Tile&, const uint8_t* stage, int) {
    return reinterpret_cast<const float*>(stage + Tile::kScalesOffset) + kFirstTokenScale;
  }

  template <class Tile>
  __device__ __forceinline__ static void load(const Params& p, const Work& work, Ring& ring,
                                              Tile& shared) {
    wait_for_previous_kernel();
    p.args.source_rows ? gather(p, work, ring, shared) : load_boxes(p, work, ring, shared);
  }

 private:
  // The last chunk may run into the next group. Those tokens' accumulators are never stored.
  template <class Tile>
  __device__ __forceinline__ static void load_boxes(const Params& p, const Work& work, Ring& ring,
                                                    Tile& shared) {
    constexpr int kChunkBytes = kChunkRows * kRowBytes;
    const auto [begin, end] = own_blocks(p);
    const unsigned chunks = ceil_div(work.rows, kChunkRows);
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
        copy.box(Tile::kTokensOffset + left * kChunkBytes, kChunkBytes << map, p.tokens[map], 0,
                 work.first_row + left * kChunkRows, block * kBlockK);
      } while (left);
      copy.commit();
    }
  }

  // Hopper's TMA cannot gather, so the lanes copy 16 bytes each and do the swizzle themselves.
  // Eight lanes take one line, and then the next three rows of the same chunk.
  template <class Tile>
  __device__ __forceinline__ static void gather(const Params& p, const Work& work, Ring& ring,
                                                Tile& shared) {
    int* const sources = shared.source_list(p.plan);
    const int32_t* const listed = p.args.source_rows + work.first_row;
    int own[ceil_div(Tile::kMaxRows, 32)];
#pragma unroll
    for (int i = 0; 32 * i < Tile::kMaxRows; ++i)
      own[i] = listed[min(32 * i + lane(), work.rows - 1)];
#pragma unroll
    for (int i = 0; 32 * i < Tile::kMaxRows; ++i) sources[32 * i + lane()] = own[i];
    __syncwarp();

    const auto [begin, end] = own_blocks(p);
    const unsigned piece = lane() % 8, first = lane() / 8 * 4, pitch = p.args.a_pitch;
#pragma unroll 1
    for (int block = begin; block < end; ++block, ring.advance()) {
      const int column = block * kBlockK + piece * 16, bytes = min(max(p.args.k - column, 0), 16);
      const uint8_t* const from = static_cast<const uint8_t*>(p.args.a) + (bytes ? column : 0);
      const uint32_t to = cute::cast_smem_ptr_to_uint(ring.buffer() + Tile::kTokensOffset) +
                          first * kRowBytes + (piece ^ first % 8) * 16;
      const auto copy_rows = [&](auto... size) {
        uint4 next = *reinterpret_cast<const uint4*>(sources + first);
#pragma unroll 1
        for (int row = 0; row < work.rows; row += kChunkRows) {
          const unsigned rows[] = {next.x, next.y, next.z, next.w};
          next = *reinterpret_cast<const uint4*>(sources + first + (row + kChunkRows) % 256);
#pragma unroll
          for (int i = 0; i < 4; ++i) {
            copy_async_16((to ^ i * 16) + (row + i) * kRowBytes, from + uint64_t{rows[i]} * pitch,
                          size...);
          }
        }
      };
      ring.await_empty();
      // A copy that may be partial takes three times the instructions.
      (block + 1) * kBlockK <= p.args.k ? copy_rows() : copy_rows(bytes);
      // This holds the stage open until the lane's copies land, and uses up no arrival.
      cutlass::arch::cpasync_barrier_arrive(ring.full());
      __syncwarp();
      if (cute::elect_one_sync()) {
        shared.rows[ring.index()] = work.rows;
        Barrier::arrive(ring.full());
      }
    }
  }
};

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
