// A strip is the 16 channels that one warp multiplies at a time. It reads them straight from global
// memory into registers.
#pragma once

#include <cute/numeric/int.hpp>

#include "gemm/kernel/params.h"

namespace qgemm {

constexpr int kStrip = 16;

struct Strip {
  unsigned channel;  // the first
  int k_block;
};

// The caches may drop these bytes first.
template <class T>
__device__ __forceinline__ T read_once(const void* address) {
  using Bits = std::conditional_t<
      sizeof(T) == 16, uint4,
      std::conditional_t<sizeof(T) == 8, uint2, cute::uint_bit_t<8 * std::min<int>(sizeof(T), 4)>>>;
  const Bits bits = __ldcs(static_cast<const Bits*>(address));
  T value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

// The address of `index` pieces of `size` bytes after `first`. The compiler may neither take
// `first` apart nor widen the product, so a loop over K spends one instruction on it.
__device__ __forceinline__ const uint8_t* nth(const uint8_t* first, unsigned index, unsigned size) {
  asm("" : "+l"(first));
  asm("mad.wide.u32 %0, %1, %2, %0;" : "+l"(first) : "r"(index), "r"(size));
  return first;
}

// Lets a format in fragment order read a strip as it reads a stage's Operands. A warp's share of a
// wgmma's operand A is just what an mma takes.
template <class Format>
class PackedStrip {
 public:
  const qgemm_dtype scale_dtype;

  __device__ __forceinline__ PackedStrip(const CommonParams& p, const Strip& strip)
      : scale_dtype(p.args.w_scale_dtype), strip_(strip) {
    Format::fetch(p, {0, int(strip.channel / kBlockN), 0}, 0, *this);
  }

  // In place of a copy, this notes where the piece lies.
  __device__ __forceinline__ void piece(int offset, int size, const void* array, int64_t index) {
    pieces_[offset > 0] = {static_cast<const uint8_t*>(array) + index * size, offset, size};
  }

  template <class T>
  __device__ __forceinline__ T read(int, int first_byte, unsigned index) const {
    const Piece piece = first_byte < pieces_[1].offset ? pieces_[0] : pieces_[1];
    return read_once<T>(nth(piece.first + index * sizeof(T), strip_.k_block, piece.size) +
                        (first_byte - piece.offset));
  }

  __device__ int half(int) const { return strip_.channel % kBlockN / kSlab; }
  __device__ unsigned thread() const { return strip_.channel % kSlab / kStrip * 32 + lane(); }

 private:
  struct Piece {
    const uint8_t* first;
    int offset = INT_MAX, size;
  };

  const Strip strip_;
  Piece pieces_[2];
};

}  // namespace qgemm
