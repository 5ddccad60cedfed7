// What the formats share whose weights are decoded in registers.
#pragma once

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

// A thread's 64 values of a slab, in a block that is [slab, part of K, thread, 16 bytes].
template <int kBits>
struct Words {
  static constexpr int kParts = kBits / 2;
  uint32_t words[4 * kParts];

  __device__ __forceinline__ Words(const Operands& in, int slab) {
    const uint4* block = reinterpret_cast<const uint4*>(in.weights + in.offset(slab));
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      const uint4 four = block[(kParts * in.half(slab) + part) * 128 + warpgroup_thread()];
      words[4 * part] = four.x, words[4 * part + 1] = four.y;
      words[4 * part + 2] = four.z, words[4 * part + 3] = four.w;
    }
  }
};

// What four threads that share two channels read of an array that is [slab, thread / 4], and starts
// `offset` bytes into a weight block.
template <class T>
__device__ __forceinline__ T of_quad(const Operands& in, int slab, int offset) {
  const T* array = reinterpret_cast<const T*>(in.weights + in.offset(slab) + offset);
  return array[in.half(slab) * 32 + warpgroup_thread() / 4];
}

// For a format whose w_scale is [E, 128 T(N)].
__device__ inline const float* padded_channel_scale(const Params& p, int expert, int channel) {
  return static_cast<const float*>(p.args.w_scale.data) +
         (int64_t{expert} * p.n_blocks * kBlockN + channel);
}

}  // namespace qgemm
