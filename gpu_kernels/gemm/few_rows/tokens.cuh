// How a warp comes by a K block of its tokens. They pass through shared memory, since a lane's
// fragments lie scattered over the rows.
#pragma once

#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/copy_sm80.hpp>

#include "gemm/few_rows/mma.cuh"
#include "gemm/few_rows/strip.cuh"
#include "gemm/kernel/copy.cuh"

namespace qgemm {

// One K block of each token. A row's padding is against bank conflicts, and holds any block scale.
template <class Format>
class TokenBlock {
 public:
  static constexpr int kRowBytes = Format::Mma::kLines * kLineBytes;
  static constexpr int kPitch = kRowBytes + 16;

  __device__ explicit TokenBlock(uint8_t* start) : start_(start) {}

  __device__ uint8_t* row(int token) const { return start_ + token * kPitch; }
  __device__ float& scale(int token) const {
    return *reinterpret_cast<float*>(row(token) + kRowBytes);
  }

  // Operand B for 8 tokens and 64 of K. Rows past the last hold anything, and are never stored.
  __device__ __forceinline__ void read(int first_token, int line,
                                       uint2 (&steps)[kLineSteps]) const {
    if constexpr (Format::kActivations == Activations::k16Bit) {
#pragma unroll
      for (int i = 0; i < kLineSteps; i += 2) {
        const uint4 words = fragments(first_token, line * kLineBytes + 32 * i);
        steps[i] = {words.x, words.y}, steps[i + 1] = {words.z, words.w};
      }
    } else {
      const uint4 words = Format::kInFragmentOrder
                              ? fragments(first_token, 64 * line)
                              : reinterpret_cast<const uint4*>(
                                    row(first_token + lane() / 4))[4 * line + lane() % 4];
#pragma unroll
      for (int i = 0; i < kLineSteps; ++i) steps[i] = widen((&words.x)[i]);
    }
  }

 private:
  // A word from each 16 of 64 bytes.
  // https://docs.nvidia.com/cuda/parallel-thread-execution/#warp-level-matrix-instructions-ldmatrix
  __device__ __forceinline__ uint4 fragments(int first_token, int first_byte) const {
    const uint8_t* own = row(first_token + lane() % 8) + first_byte + lane() / 8 * 16;
    uint4 words;
    cute::SM75_U32x4_LDSM_N::copy(*reinterpret_cast<const cute::uint128_t*>(own), words.x, words.y,
                                  words.z, words.w);
    return words;
  }

  uint8_t* const start_;
};

// A warp copies its own K blocks of the tokens, with four lanes to a row.
template <class Format, int kRows>
class WarpTokens {
  using Block = TokenBlock<Format>;
  static constexpr int kEights = kRows / 8;
  static constexpr bool kBlockScales = Format::kActivations == Activations::kFp8ByBlock;

 public:
  static constexpr int kStageBytes = kRows * Block::kPitch;

  __device__ __forceinline__ WarpTokens(const CommonParams& p, uint8_t* stages)
      : p_(p), stages_(stages) {
#pragma unroll
    for (int e = 0; e < kEights; ++e) {
      const int row = min(token(e), p.args.rows - 1);
      rows_[e] = static_cast<const uint8_t*>(p.args.a) + row * p.args.a_pitch + first_byte();
      scales_[e] = p.a_scales(0) + p.a_scale_offset(row >> p.a_scale_shift);
      row_scales_[e] = !kBlockScales && p.args.a_scale.data ? *scales_[e] : 1;
    }
  }

  __device__ float row_scale(int token) const {
    return __shfl_sync(~0u, token < 8 ? row_scales_[0] : row_scales_[kEights - 1], token % 8 * 4);
  }

  __device__ Block block(int stage) const { return Block(stages_ + stage * kStageBytes); }

  __device__ __forceinline__ void fetch(int k_block, int stage) const {
#pragma unroll
    for (int e = 0; e < kEights; ++e) {
      if (token(e) >= p_.args.rows) continue;
      const uint8_t* const from = nth(rows_[e], k_block, Block::kRowBytes);
      uint8_t* const to = block(stage).row(token(e)) + first_byte();
#pragma unroll
      for (int byte = 0; byte < Block::kRowBytes; byte += 64)
        copy_through_l1(to + byte, from + byte);
      if (kBlockScales && lane() % 4 == 0)
        copy_async(&block(stage).scale(token(e)),
                   scales_[e] + k_block * p_.args.a_scale.block_stride);
    }
  }

 private:
  __device__ static int token(int eight) { return 8 * eight + lane() / 4; }
  __device__ static int first_byte() { return lane() % 4 * 16; }

  // The SM's other CTAs will want the same 16 bytes.
  __device__ static void copy_through_l1(void* shared, const void* global) {
    asm volatile(
        "cp.async.ca.shared.global [%0], [%1], 16;" ::"r"(cute::cast_smem_ptr_to_uint(shared)),
        "l"(global)
        : "memory");
  }

  const CommonParams& p_;
  uint8_t* const stages_;
  const uint8_t* rows_[kEights];
  const float* scales_[kEights];
  float row_scales_[kEights];
};

}  // namespace qgemm
