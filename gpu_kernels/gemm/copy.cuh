// Where a format's weights go. A format names the pieces of a tile once, for either destination.
#pragma once

#include <cute/arch/copy_sm90_tma.hpp>

namespace qgemm {

// Into a pipeline stage, signalling its barrier.
struct StageCopy {
  uint8_t* destination;
  uint64_t* barrier;
  cute::TMA::CacheHintSm90 hint;
  int bytes = 0;  // issued so far

  __device__ void box(int offset, int size, const CUtensorMap& map, int plane, int row,
                      int column) {
    cute::SM90_TMA_LOAD_3D::copy(&map, barrier, static_cast<uint64_t>(hint), destination + offset,
                                 column, row, plane);
    bytes += size;
  }

  // Piece `index` of an array whose pieces are `size` bytes each.
  __device__ void piece(int offset, int size, const void* array, int64_t index) {
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
        " [%0], [%1], %2, [%3], %4;" ::"r"(cute::cast_smem_ptr_to_uint(destination + offset)),
        "l"(static_cast<const uint8_t*>(array) + index * size), "r"(size),
        "r"(cute::cast_smem_ptr_to_uint(barrier)), "l"(static_cast<uint64_t>(hint))
        : "memory");
    bytes += size;
  }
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
