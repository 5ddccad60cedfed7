// Pulls the first weights of a later GEMM into the L2, so that memory does not idle between
// launches.
#pragma once

#include <cute/arch/cluster_sm90.hpp>
#include <cute/arch/copy_sm90_tma.hpp>

namespace qgemm {

// The start of each of a weight's arrays, for the first few experts that have rows. That is the
// order in which a GEMM reads them.
struct Lookahead {
  struct Array {
    const uint8_t* data;
    int64_t expert_bytes;
    int bytes;  // of each expert; a multiple of 16
  };

  Array arrays[2];
  int experts;  // 0 for no lookahead

  // One warp of each CTA calls this, and takes a slice of every expert. `expert_of(group)` is -1
  // for a group with no rows.
  template <class ExpertOf>
  __device__ void prefetch(int groups, ExpertOf expert_of) const {
    const int lane = threadIdx.x % 32;
#pragma unroll 1
    for (int first = 0, found = 0; first < groups && found < experts; first += 32) {
      const int expert = first + lane < groups ? expert_of(first + lane) : -1;
#pragma unroll 1
      for (unsigned used = __ballot_sync(~0u, expert >= 0); used && found < experts;
           used &= used - 1, ++found) {
        prefetch_slice(__shfl_sync(~0u, expert, __ffs(used) - 1));
      }
    }
  }

 private:
  __device__ void prefetch_slice(int expert) const {
    constexpr unsigned kLine = 128;
#pragma unroll
    for (const Array& array : arrays) {
      const int slice = (array.bytes / gridDim.x / kLine + 1) * kLine, first = blockIdx.x * slice;
      if (first >= array.bytes || !cute::elect_one_sync()) continue;
      cute::SM90_BULK_COPY_G2S::PREFETCH::copy(array.data + expert * array.expert_bytes + first,
                                               min(slice, array.bytes - first));
    }
  }
};

}  // namespace qgemm
