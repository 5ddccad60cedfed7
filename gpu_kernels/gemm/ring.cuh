// A ring of shared-memory buffers that some warps fill and others empty.
#pragma once

#include <cutlass/arch/barrier.h>

#include "gemm/params.h"

namespace qgemm {

using Barrier = cutlass::arch::ClusterTransactionBarrier;

// One arrival for a whole warp, after all that its lanes have read and written.
__device__ inline void warp_arrive(uint64_t* barrier) {
  __syncwarp();
  if (cute::elect_one_sync()) Barrier::arrive(barrier);
}

struct RingBarriers {
  uint64_t full[kMaxDepth], empty[kMaxDepth];

  // By one elected thread: spread over lanes, each barrier would cost a fence of its own.
  __device__ void initialize(int fillers, int emptiers) {
#pragma unroll
    for (int i = 0; i < kMaxDepth; ++i)
      Barrier::init(&full[i], fillers), Barrier::init(&empty[i], emptiers);
  }
};

// One warp's position in a ring.
class Ring {
 public:
  __device__ Ring(RingBarriers& barriers, uint8_t* buffers, int depth, int buffer_bytes)
      : barriers_(barriers), buffers_(buffers), depth_(depth), buffer_bytes_(buffer_bytes) {}

  __device__ int index() const { return index_; }
  __device__ uint8_t* buffer() const { return buffers_ + index_ * buffer_bytes_; }
  __device__ uint64_t* full() const { return &barriers_.full[index_]; }

  __device__ void await_empty() const { Barrier::wait(&barriers_.empty[index_], phase_ ^ 1); }
  __device__ void await_full() const { Barrier::wait(full(), phase_); }
  __device__ void release() const { warp_arrive(&barriers_.empty[index_]); }

  __device__ bool next_is_full() const {
    Ring next = *this;
    next.advance();
    return Barrier::test_wait(next.full(), next.phase_, true);
  }

  __device__ void advance() {
    if (++index_ == depth_) index_ = 0, phase_ ^= 1;
  }

 private:
  RingBarriers& barriers_;
  uint8_t* buffers_;
  int depth_, buffer_bytes_;
  int index_ = 0, phase_ = 0;
};

}  // namespace qgemm
