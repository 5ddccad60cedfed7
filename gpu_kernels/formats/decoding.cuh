// What the formats share whose weights are decoded in registers. A Source of packed bytes is a
// stage's Operands, or a PackedStrip in global memory.
#pragma once

#include "gemm/few_rows/instantiate.cuh"
#include "gemm/kernel/instantiate.cuh"

namespace qgemm {

// A byte for each of the four low nibbles: that byte of `low` and `high` if the nibble is below 8,
// and otherwise its sign bit, repeated. __byte_perm would mask the nibbles first.
// https://docs.nvidia.com/cuda/parallel-thread-execution/#data-movement-and-conversion-instructions-prmt
__device__ inline uint32_t permute(uint32_t low, uint32_t high, uint32_t nibbles) {
  uint32_t bytes;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(low), "r"(high), "r"(nibbles));
  return bytes;
}

// word & mask | bits. Given two constants, the compiler would take two instructions.
// https://docs.nvidia.com/cuda/parallel-thread-execution/#logic-and-shift-instructions-lop3
__device__ inline uint32_t mask_and_set(uint32_t word, uint32_t mask, uint32_t bits) {
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(word) : "r"(mask), "r"(bits));
  return word;
}

// kParts of a thread's share of a slab, in a block that is [slab, kAll parts of K, thread, 16
// bytes].
template <int kParts, int kAll = kParts>
struct Words {
  uint32_t words[4 * kParts];

  Words() = default;

  template <class Source>
  __device__ __forceinline__ Words(const Source& in, int slab, int first = 0) {
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      const uint4 four = in.template read<uint4>(slab, (first + part) * 128 * sizeof(uint4),
                                                 kAll * in.half(slab) * 128 + in.thread());
      words[4 * part] = four.x, words[4 * part + 1] = four.y;
      words[4 * part + 2] = four.z, words[4 * part + 3] = four.w;
    }
  }
};

// Element `i` of the kCount that four threads share, as they have the same two channels. The array
// is [slab, thread / 4, kCount], and starts `offset` bytes into a weight block.
template <class T, int kCount = 1, class Source>
__device__ __forceinline__ T of_quad(const Source& in, int slab, int offset, int i = 0) {
  return in.template read<T>(slab, offset + i * sizeof(T),
                             (in.half(slab) * 32 + in.thread() / 4) * kCount);
}

// For a format whose w_scale is [E, 128 T(N)].
__device__ inline const float* padded_channel_scale(const CommonParams& p, int expert,
                                                    int channel) {
  return static_cast<const float*>(p.args.w_scale.data) +
         (int64_t{expert} * p.n_blocks * kBlockN + channel);
}

}  // namespace qgemm
