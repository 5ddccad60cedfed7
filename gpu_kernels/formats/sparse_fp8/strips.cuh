// sparse_fp8 in the kernel for few rows, on the 16-bit sparse mma. A lane reads the kept values of
// 32 of K for its two channels, and gives two of their quads to each mma.
// https://docs.nvidia.com/cuda/parallel-thread-execution/#warp-level-matrix-fragment-sparse-mma-16832-f16bf16
#pragma once

#include "formats/decoding.cuh"

namespace qgemm {

// It takes two steps of K. Of each four lanes, pair kPair gives the positions.
template <class Mma, int kPair>
__device__ __forceinline__ void sparse_mma(const uint32_t (&kept)[4], uint32_t positions,
                                           const uint2* tokens, Sums& sums) {
#define QGEMM_SPARSE_MMA(type)                                                               \
  asm("mma.sp::ordered_metadata.sync.aligned.m16n8k32.row.col.f32." type "." type            \
      ".f32"                                                                                 \
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9, %10, %11}, {%0, %1, %2, %3}, %12, %13;" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                           \
      : "r"(kept[0]), "r"(kept[1]), "r"(kept[2]), "r"(kept[3]), "r"(tokens[0].x),            \
        "r"(tokens[0].y), "r"(tokens[1].x), "r"(tokens[1].y), "r"(positions), "n"(kPair))
  if constexpr (kInBf16<Mma>) {
    QGEMM_SPARSE_MMA("bf16");
  } else {
    QGEMM_SPARSE_MMA("f16");
  }
#undef QGEMM_SPARSE_MMA
}

template <class Format, class Mma>
struct SparseStrips : FewRows<Format, Mma> {
  static constexpr Order kOrder = Order::kSparseRows;
  static constexpr int kSteps = kLineSteps / 2;

  struct Weights {
    uint4 kept[2];          // by channel
    uint32_t positions[2];  // of channel lane / 2 % 2, for 32 of each 64 of K
  };

  __device__ __forceinline__ static Weights load(const CommonParams& p, const Strip& at) {
    const int64_t first_block = WeightBlock{0, int(at.channel / kBlockN), 0}.index(p);
    const unsigned channel = at.channel % kBlockN, row = lane() / 4;
    const uint8_t* const kept =
        nth(static_cast<const uint8_t*>(p.args.w) + first_block * Format::kValueBytes +
                (channel % kSlab + row) * kLineBytes + channel / kSlab * 64 + lane() % 4 * 16,
            at.k_block, Format::kValueBytes);
    const int word = 2 * channel + 4 * row + lane() % 2 * 2 + lane() / 2 % 2;
    const uint8_t* const positions = nth(reinterpret_cast<const uint8_t*>(p.args.w_meta) +
                                             first_block * Format::kPositionBytes + 4 * word,
                                         at.k_block, Format::kPositionBytes);
    return {{read_once<uint4>(kept), read_once<uint4>(kept + 8 * kLineBytes)},
            {read_once<uint32_t>(positions),
             read_once<uint32_t>(positions + Format::kPositionBytes / 2)}};
  }

  struct Decoded {
    uint32_t kept[kSteps][4], positions;
  };

  __device__ __forceinline__ static void decode(const Weights& weights, int line,
                                                const typename Format::Table&, Decoded& out) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const int word = kSteps * line + step;
      widen<Mma>((&weights.kept[0].x)[word], (&weights.kept[1].x)[word], out.kept[step]);
    }
    out.positions = transposed(weights.positions, line);
  }

  __device__ __forceinline__ static void multiply(const Decoded& weights, const TokenLine& tokens,
                                                  int step, Sums& sums) {
    step == 0 ? sparse_mma<Mma, 0>(weights.kept[0], weights.positions, tokens, sums)
              : sparse_mma<Mma, 1>(weights.kept[1], weights.positions, tokens + 2, sums);
  }

 private:
  // Lane l of four needs nibble 4 line + l of all their eight words, by channel and then along K.
  // They exchange half a word, and then every other nibble.
  __device__ __forceinline__ static uint32_t transposed(const uint32_t (&words)[2], int line) {
    uint32_t own = permute(words[0], words[1], line ? 0x7362 : 0x5140);
    own = permute(own, __shfl_xor_sync(~0u, own, 2), lane() & 2 ? 0x3276 : 0x5410);
    const uint32_t other = __shfl_xor_sync(~0u, own, 1);
    const uint32_t stays = lane() % 2 ? 0xf0f0f0f0 : 0x0f0f0f0f;
    return (own & stays) | (__funnelshift_l(other, other, lane() % 2 ? 28 : 4) & ~stays);
  }
};

}  // namespace qgemm
