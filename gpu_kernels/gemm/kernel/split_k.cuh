// Split K: the CTAs of a cluster each sum a range of K, and add up through distributed shared
// memory. There is no workspace and no atomic, and the order of the additions is fixed.
// https://docs.nvidia.com/cuda/parallel-thread-execution/#data-movement-and-conversion-instructions-st-async
#pragma once

#include <cute/arch/cluster_sm90.hpp>

#include "gemm/kernel/tile.cuh"

namespace qgemm {

struct BlockRange {
  int begin, end;
};

__device__ inline BlockRange own_blocks(const Params& p) {
  const int rank = cute::block_rank_in_cluster();
  return {p.block_cuts[rank], p.block_cuts[rank + 1]};
}

// Each CTA sends its part of a chunk to the owner's operand ring, which is idle because a split
// launch gives a cluster one tile. Leaves the totals of this CTA's own chunks in `acc`.
template <class Tile>
__device__ __forceinline__ void reduce_over_cluster(const Params& p,
                                                    typename Tile::Accumulators& acc, int rows,
                                                    Tile& shared) {
  constexpr int kSenders = kConsumers * 128;
  constexpr int kQuads = Tile::kSlabs * 2;  // float4s, a thread and chunk
  const int rank = cute::block_rank_in_cluster(), splits = p.plan.splits;
  const unsigned owned = chunks_of_cta(p, rows);
  float4* const partials = reinterpret_cast<float4*>(shared.buffers()) + threadIdx.x;
  const auto partial = [&](int part, int quad) {
    return partials + (part * kQuads + quad) * kSenders;
  };
  const auto quad_of = [&](int chunk, int quad) {
    return &acc[quad / 2][chunk * 8 + quad % 2 * 4];
  };
  const auto at_peer = [](const void* local, int peer) {
    return cute::set_block_rank(cute::cast_smem_ptr_to_uint(local), peer);
  };

  if (threadIdx.x == 0) {
    Barrier::arrive_and_expect_tx(
        &shared.partials_full, __popc(owned) * (splits - 1) * kQuads * kSenders * sizeof(float4));
  }
  meet_consumers();  // both have left the ring
  Barrier::arrive(&shared.peers_idle, threadIdx.x, threadIdx.x < splits);
  await_phase(&shared.peers_idle, 0);

#pragma unroll
  for (int chunk = 0, owner = 0; chunk < Tile::kMaxRows / kChunkRows; ++chunk) {
    if (chunk * kChunkRows >= rows) break;
#pragma unroll
    for (int quad = 0; quad < kQuads; ++quad) {
      const float* sum = quad_of(chunk, quad);
      float4* const to = partial(chunk - owner + rank, quad);
      if (owner == rank) {
        *to = {sum[0], sum[1], sum[2], sum[3]};
      } else {
        asm volatile(
            "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, "
            "[%5];" ::"r"(at_peer(to, owner)),
            "f"(sum[0]), "f"(sum[1]), "f"(sum[2]), "f"(sum[3]),
            "r"(at_peer(&shared.partials_full, owner))
            : "memory");
      }
    }
    if (++owner == splits) owner = 0;
  }
  await_phase(&shared.partials_full, 0);

#pragma unroll
  for (int chunk = 0; chunk < Tile::kMaxRows / kChunkRows; ++chunk) {
    if (owned >> chunk == 0) break;
    if (!(owned >> chunk & 1)) continue;
#pragma unroll
    for (int i = 0; i < kQuads * 4; ++i) quad_of(chunk, i / 4)[i % 4] = 0;
#pragma unroll 1
    for (int sender = 0; sender < splits; ++sender) {
#pragma unroll
      for (int quad = 0; quad < kQuads; ++quad) {
        const float4 part = *partial(chunk - rank + sender, quad);
        float* sum = quad_of(chunk, quad);
        sum[0] += part.x, sum[1] += part.y, sum[2] += part.z, sum[3] += part.w;
      }
    }
  }
}

}  // namespace qgemm
