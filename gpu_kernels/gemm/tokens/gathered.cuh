// The token loader of a GEMM whose rows lie scattered, as an MoE block's tokens do before they are
// sorted by expert. Hopper's TMA cannot gather, so the lanes copy 16 bytes each, and swizzle them.
#pragma once

#include "gemm/tokens/staged.cuh"

namespace qgemm {

constexpr int kPieceBytes = 16;

// Lists where the tile's rows start, in pieces. The list runs on with the last row to whole chunks.
template <class Tile>
__device__ __forceinline__ void list_sources(const Params& p, const Work& work, unsigned* sources) {
  const int32_t* const rows = p.args.source_rows + work.first_row;
  const unsigned pitch = p.args.a_pitch / kPieceBytes;
  unsigned own[ceil_div(Tile::kMaxRows, 32)];
#pragma unroll
  for (int i = 0; 32 * i < Tile::kMaxRows; ++i) own[i] = rows[min(32 * i + lane(), work.rows - 1)];
#pragma unroll
  for (int i = 0; 32 * i < Tile::kMaxRows; ++i) sources[32 * i + lane()] = own[i] * pitch;
  __syncwarp();
}

// Eight lanes copy kLines of a row, and then those of the next three rows. `bytes` is given only
// for a line that K cuts short, as such a copy takes three times the instructions.
template <int kLines, class... Bytes>
__device__ __forceinline__ void gather_lines(const Params& p, const uint8_t* from, uint8_t* tokens,
                                             const unsigned* sources, int rows, Bytes... bytes) {
  const unsigned first = lane() / 8 * 4;
  const uint32_t to =
      cute::cast_smem_ptr_to_uint(tokens) + first * kLineBytes + (lane() ^ first) % 8 * kPieceBytes;
  asm volatile("" : "+l"(from));  // or the compiler adds its parts to every row's address
#pragma unroll 1
  for (int row = 0; row < rows; row += kChunkRows) {
    const uint4 listed = *reinterpret_cast<const uint4*>(sources + first + row);
    const unsigned starts[] = {listed.x, listed.y, listed.z, listed.w};
#pragma unroll
    for (int i = 0; i < 4 * kLines; ++i) {
      const int own = i / kLines, line = i % kLines;
      copy_async_16(
          (to ^ own * kPieceBytes) + (row + own) * kLineBytes + line * StagedTokens::line_step(p),
          reinterpret_cast<const uint4*>(from + line * kLineBytes) + starts[own], bytes...);
    }
  }
}

template <class Tile>
__device__ __forceinline__ void gather_tokens(const Params& p, const Work& work, Ring& ring,
                                              Tile& shared) {
  constexpr int kLines = Tile::Mma::kLines;
  unsigned* const sources = shared.source_list(p.plan);
  list_sources<Tile>(p, work, sources);
  post_height(work, ring, shared);
  const auto [begin, end] = own_blocks(p);
#pragma unroll 1
  for (int block = begin; block < end; ++block, ring.advance()) {
    const int start = block * kLines * kLineBytes + lane() % 8 * kPieceBytes;
    const auto* a = static_cast<const uint8_t*>(p.args.a);
    uint8_t* const tokens = ring.buffer() + Tile::kTokensOffset;
    ring.await_empty();
    if ((block + 1) * kBlockK <= p.args.k) {
      gather_lines<kLines>(p, a + start, tokens, sources, work.rows);
    } else {
#pragma unroll 1
      for (int line = 0; line < kLines; ++line) {
        const int left = p.a_row_bytes - start - line * kLineBytes;
        gather_lines<1>(p, left > 0 ? a + start + line * kLineBytes : a,
                        tokens + line * StagedTokens::line_step(p), sources, work.rows,
                        min(max(left, 0), kPieceBytes));
      }
    }
    cutlass::arch::cpasync_barrier_arrive_noinc(ring.full());
    __syncwarp();
    if (cute::elect_one_sync()) Barrier::arrive(ring.full());
  }
}

// The whole of this warp's work. A tile loop of its own leaves it the registers of the other roles.
template <class Tile>
__device__ __forceinline__ void produce_by_gathering(const Params& p, Tile& shared) {
  Ring ring = shared.operand_ring(p.plan);
  wait_for_previous_kernel();
  GroupScheduler<Tile> scheduler(p);
  for (Work work; (work = scheduler.next()).rows > 0;) {
    gather_tokens(p, work, ring, shared);
    if (p.plan.splits > 1) break;
  }
  post_end_of_work(p, ring, shared);
}

}  // namespace qgemm
