// Asynchronous copies from global memory. A format names the pieces of a weight block once, for
// either StageCopy or L2Prefetch.
// https://docs.nvidia.com/cuda/parallel-thread-execution/#data-movement-and-conversion-instructions-cp-async-bulk
#pragma once

#include <cute/arch/copy_sm90_tma.hpp>

#include "gemm/kernel/ring.cuh"

namespace qgemm {

constexpr int kWordsPerSector = 8;  // the caches fetch 32 bytes at a time

// One scale, which needs neither a register nor TMA's alignment. One that does not
// exist is not read, and becomes 0: a branch would cost a loader more than the copy.
__device__ inline void copy_async(float* shared, const float* global, bool exists = true) {
  asm volatile(
      "{ .reg .pred absent; setp.eq.b32 absent, %2, 0;\n"
      "cp.async.ca.shared.global [%0], [%1], 4, absent; }" ::"r"(
          cute::cast_smem_ptr_to_uint(shared)),
      "l"(global), "r"(int(exists))
      : "memory");
}

__device__ inline void copy_async_16(uint32_t shared, const void* global) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared), "l"(global) : "memory");
}

// Those from `bytes` on are not read, and become 0.
__device__ inline void copy_async_16(uint32_t shared, const void* global, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared), "l"(global),
               "r"(bytes)
               : "memory");
}

// Brings up to 32 sectors into the L1. ptxas would drop a load with no effect, so a value that no
// group has makes the warp yield.
__device__ inline void prefetch_to_l1(const int32_t* words, int count) {
  const int32_t word = words[min(lane() * kWordsPerSector, count - 1)];
  if (__any_sync(~0u, word == INT32_MIN)) __nanosleep(0);
}

// Into the ring's current stage, by one thread.
class StageCopy {
  using Hint = cute::TMA::CacheHintSm90;

 public:
  __device__ StageCopy(const Ring& ring, bool read_once)
      : ring_(ring), hint_(uint64_t(read_once ? Hint::EVICT_FIRST : Hint::EVICT_NORMAL)) {}

  __device__ void box(int offset, int size, const CUtensorMap& map, int plane, int row,
                      int column) {
    cute::SM90_TMA_LOAD_3D::copy(&map, ring_.full(), hint_, ring_.buffer() + offset, column, row,
                                 plane);
    bytes_ += size;
  }

  // Piece `index` of an array whose pieces are `size` bytes each.
  __device__ void piece(int offset, int size, const void* array, int64_t index) {
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
        " [%0], [%1], %2, [%3], %4;" ::"r"(cute::cast_smem_ptr_to_uint(ring_.buffer() + offset)),
        "l"(static_cast<const uint8_t*>(array) + index * size), "r"(size),
        "r"(cute::cast_smem_ptr_to_uint(ring_.full())), "l"(hint_)
        : "memory");
    bytes_ += size;
  }

  __device__ void commit() const { Barrier::arrive_and_expect_tx(ring_.full(), bytes_); }

 private:
  const Ring& ring_;
  uint64_t hint_;
  int bytes_ = 0;
};

// Into L2 only. That is safe while an earlier kernel may still be writing the weights.
struct L2Prefetch {
  __device__ void box(int, int, const CUtensorMap& map, int plane, int row, int column) {
    cute::SM90_TMA_LOAD_3D::PREFETCH::copy(&map, column, row, plane);
  }

  __device__ void piece(int, int size, const void* array, int64_t index) {
    cute::SM90_BULK_COPY_G2S::PREFETCH::copy(static_cast<const uint8_t*>(array) + index * size,
                                             size);
  }
};

}  // namespace qgemm
