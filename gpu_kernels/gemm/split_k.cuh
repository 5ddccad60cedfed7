// Split K: the CTAs of a cluster each sum a range of K, and add up through shared memory. There is
// no workspace and no atomic, and the order of the additions is fixed.
#pragma once

#include <cute/arch/cluster_sm90.hpp>

#include "gemm/params.h"

namespace qgemm {

struct BlockRange {
  int begin, end;
};

__device__ inline BlockRange own_blocks(const Params& p) {
  const int rank = cute::block_rank_in_cluster();
  return {p.k_blocks * rank / p.plan.splits, p.k_blocks * (rank + 1) / p.plan.splits};
}

// Chunk c of the tile belongs to CTA c % splits. Each CTA sends its part of a chunk to the owner's
// ring, which is idle because a split launch gives a cluster one tile. Leaves this CTA's chunks in
// `sums` and returns them as a bit mask.
template <int kSlabs, int kSize>
__device__ __forceinline__ unsigned reduce_over_cluster(float (&sums)[kSlabs][kSize], int rows,
                                                        int splits, uint8_t* ring) {
  constexpr int kThreads = kConsumers * 128, kQuads = kSlabs * 2;  // a thread's float4s in a chunk
  const int rank = cute::block_rank_in_cluster();
  float4* const inbox = reinterpret_cast<float4*>(ring) + threadIdx.x;
  const auto slot = [&](int part, int quad) { return inbox + (part * kQuads + quad) * kThreads; };
  const auto own = [&](int chunk, int quad) { return &sums[quad / 2][chunk * 8 + quad % 2 * 4]; };

  cute::cluster_arrive_relaxed();
  cute::cluster_wait();
  unsigned owned = 0;
#pragma unroll
  for (int chunk = 0, owner = 0; chunk < kSize / 8; ++chunk) {
    if (chunk * kChunk >= rows) break;
#pragma unroll
    for (int quad = 0; quad < kQuads; ++quad) {
      const float* sum = own(chunk, quad);
      const uint32_t address = cute::cast_smem_ptr_to_uint(slot(chunk - owner + rank, quad));
      asm volatile("st.shared::cluster.v4.f32 [%0], {%1, %2, %3, %4};" ::"r"(
                       cute::set_block_rank(address, owner)),
                   "f"(sum[0]), "f"(sum[1]), "f"(sum[2]), "f"(sum[3])
                   : "memory");
    }
    owned |= (owner == rank) << chunk;
    if (++owner == splits) owner = 0;
  }
  cute::cluster_sync();

#pragma unroll
  for (int chunk = 0; chunk < kSize / 8; ++chunk) {
    if (!(owned >> chunk & 1)) continue;
#pragma unroll
    for (int i = 0; i < kQuads * 4; ++i) own(chunk, i / 4)[i % 4] = 0;
#pragma unroll 1
    for (int sender = 0; sender < splits; ++sender) {
#pragma unroll
      for (int quad = 0; quad < kQuads; ++quad) {
        const float4 part = *slot(chunk - rank + sender, quad);
        float* sum = own(chunk, quad);
        sum[0] += part.x, sum[1] += part.y, sum[2] += part.z, sum[3] += part.w;
      }
    }
  }
  return owned;
}

}  // namespace qgemm
