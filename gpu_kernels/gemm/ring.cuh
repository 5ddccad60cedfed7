// The ring of shared-memory stages between the producer warp and the consumer warpgroups.
#pragma once

#include <cutlass/arch/barrier.h>

#include "gemm/params.h"

namespace qgemm {

struct RingControl {
  uint64_t full[kMaxStages], empty[kMaxStages];
  Work work[kMaxStages];  // a tile's description rides with its first stage
};
static_assert(sizeof(RingControl) <= kControlBytes);

// One warp's position in the ring.
class Ring {
  using Barrier = cutlass::arch::ClusterTransactionBarrier;

 public:
  __device__ Ring(const Plan& plan, uint8_t* shared)
      : plan_(plan),
        stages_(shared),
        control_(*reinterpret_cast<RingControl*>(shared + plan.shared_bytes - kControlBytes)) {}

  // By the whole CTA.
  __device__ void initialize(int producer_arrivals) {
    if (threadIdx.x < plan_.stages) {
      Barrier::init(&control_.full[threadIdx.x], producer_arrivals);
      Barrier::init(&control_.empty[threadIdx.x], kConsumers * 4);
      cutlass::arch::fence_view_async_shared();
    }
    __syncthreads();
  }

  __device__ uint8_t* stage() const { return stages_ + index_ * plan_.stage_bytes; }
  __device__ Work& work() const { return control_.work[index_]; }
  __device__ uint64_t* full_barrier() const { return &control_.full[index_]; }

  __device__ void await_empty() const { Barrier::wait(&control_.empty[index_], phase_ ^ 1); }
  __device__ void commit(int bytes) const { Barrier::arrive_and_expect_tx(full_barrier(), bytes); }

  __device__ void await_full() const { Barrier::wait(full_barrier(), phase_); }
  __device__ void release() const {
    __syncwarp();
    if (lane() == 0) Barrier::arrive(&control_.empty[index_]);
  }

  __device__ void advance() {
    if (++index_ == plan_.stages) index_ = 0, phase_ ^= 1;
  }

 private:
  const Plan& plan_;
  uint8_t* stages_;
  RingControl& control_;
  int index_ = 0, phase_ = 0;
};

}  // namespace qgemm
