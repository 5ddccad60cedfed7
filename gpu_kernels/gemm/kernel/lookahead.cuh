// Pulls a Lookahead's weights into the L2.
#pragma once

#include <cute/arch/cluster_sm90.hpp>
#include <cute/arch/copy_sm90_tma.hpp>

#include "gemm/kernel/lookahead.h"

namespace qgemm {

__device__ inline void prefetch_slice(const Lookahead& ahead, int expert) {
  constexpr unsigned kLine = 128;
#pragma unroll
  for (const Lookahead::Array& array : ahead.arrays) {
    const int slice = (array.bytes / gridDim.x / kLine + 1) * kLine, first = blockIdx.x * slice;
    if (first >= array.bytes || !cute::elect_one_sync()) continue;
    cute::SM90_BULK_COPY_G2S::PREFETCH::copy(array.data + expert * array.expert_bytes + first,
                                             min(slice, array.bytes - first));
  }
}

// One warp of each CTA calls this, and takes a slice of every expert. `expert_of(group)` is -1 for
// a group with no rows.
template <class ExpertOf>
__device__ void prefetch(const Lookahead& ahead, int groups, ExpertOf expert_of) {
  const int lane = threadIdx.x % 32;
#pragma unroll 1
  for (int first = 0, found = 0; first < groups && found < ahead.experts; first += 32) {
    const int expert = first + lane < groups ? expert_of(first + lane) : -1;
#pragma unroll 1
    for (unsigned used = __ballot_sync(~0u, expert >= 0); used && found < ahead.experts;
         used &= used - 1, ++found) {
      prefetch_slice(ahead, __shfl_sync(~0u, expert, __ffs(used) - 1));
    }
  }
}

}  // namespace qgemm
