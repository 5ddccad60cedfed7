// A ring of shared-memory buffers that some warps fill and others empty.
#pragma once

#include <cutlass/arch/barrier.h>

#include "gemm/kernel/params.h"

namespace qgemm {

using Barrier = cutlass::arch::ClusterTransactionBarrier;

constexpr int kConsumerWarps = kConsumers * 4;
constexpr int kThreads = (kConsumers + 1) * 128;

__device__ inline void meet_consumers() { cutlass::arch::NamedBarrier::sync(kConsumers * 128, 0); }

// With a time limit, the warp sleeps until the barrier wakes it instead of polling.
__device__ inline void await_phase(uint64_t* barrier, int parity) {
  asm volatile(
      "{ .reg .pred done;\n"
      "AGAIN: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1, 10000000;\n"
      "@!done bra AGAIN; }" ::"r"(cute::cast_smem_ptr_to_uint(barrier)),
      "r"(parity)
      : "memory");
}

// A warp arrives once, after all that its lanes have read and written. compute-sanitizer's
// racecheck credits an arrival only to the lane that made it, so it is given a build in which they
// all do.
#ifdef QGEMM_RACECHECK
constexpr int kWarpArrivals = 32;
#else
constexpr int kWarpArrivals = 1;
#endif

__device__ inline void warp_arrive(uint64_t* barrier, bool wanted = true) {
  __syncwarp();
  if ((kWarpArrivals > 1 || cute::elect_one_sync()) & wanted) Barrier::arrive(barrier);
}

struct RingBarriers {
  uint64_t full[kMaxDepth], empty[kMaxDepth];

  // One elected thread calls this. Spread over lanes, each barrier would cost a fence of its own.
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

  __device__ bool is_full() const { return Barrier::test_wait(full(), phase_, true); }
  __device__ void await_full() const { await_phase(full(), phase_); }
  __device__ void await_empty() const { await_phase(&barriers_.empty[index_], phase_ ^ 1); }
  __device__ void release(int index, bool held = true) const {
    warp_arrive(&barriers_.empty[index], held);
  }

  __device__ void advance() {
    if (++index_ == depth_) index_ = 0, phase_ ^= 1;
  }

  // For another warp to go on from.
  __device__ unsigned position() const { return 2 * index_ + phase_; }
  __device__ void move_to(unsigned position) { index_ = position / 2, phase_ = position % 2; }

 private:
  RingBarriers& barriers_;
  uint8_t* buffers_;
  int depth_, buffer_bytes_;
  int index_ = 0, phase_ = 0;
};

}  // namespace qgemm
