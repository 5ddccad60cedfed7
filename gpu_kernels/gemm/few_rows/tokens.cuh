// How a warp comes by a K block of its tokens. They pass through shared memory, since a lane's
// fragments lie scattered over the rows.
#pragma once

#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/copy_sm80.hpp>

#include "gemm/few_rows/mma.cuh"
#include "gemm/few_rows/strip.cuh"
#include "gemm/kernel/copy.cuh"

namespace qgemm {

// The order in which a format's weights, as they are stored, give a warp a K block. The tokens are
// read to match.
enum class Order {
  kFragments,     // that of a 16-bit mma
  kFp8Fragments,  // a lane has four of each 16
  kRows,          // a lane has 16 of each 64
  kSparseRows,    // a lane has the kept weights of 32
};

// One K block of each token. A row's padding is against bank conflicts, and holds any block scale.
template <class Format>
class TokenBlock {
  static constexpr Order kOrder = Format::kOrder;
  static constexpr bool k16Bit = Format::kActivations == Activations::k16Bit;

 public:
  static constexpr int kRowBytes = Format::Mma::kLines * kLineBytes;
  static constexpr int kPitch = kRowBytes + (k16Bit && kOrder == Order::kFp8Fragments ? 32 : 16);

  __device__ explicit TokenBlock(uint8_t* start) : start_(start) {}

  __device__ uint8_t* row(int token) const { return start_ + token * kPitch; }
  __device__ float& scale(int token) const {
    return *reinterpret_cast<float*>(row(token) + kRowBytes);
  }

  // Rows past the last hold anything, and are never stored.
  __device__ __forceinline__ void read(int first_token, int line, TokenLine& steps) const {
    const uint8_t* const own = row(first_token + lane() / 4);
    const int place = lane() % 4;
    if constexpr (!k16Bit) {
      const uint4 codes = kOrder == Order::kRows
                              ? reinterpret_cast<const uint4*>(own)[4 * line + place]
                              : fragments(first_token, 64 * line);
#pragma unroll
      for (int i = 0; i < kLineSteps; ++i) steps[i] = widen<Fp8Mma>((&codes.x)[i]);
    } else if constexpr (kOrder == Order::kFp8Fragments) {
#pragma unroll
      for (int i = 0; i < kLineSteps; ++i)
        steps[i] = reinterpret_cast<const uint2*>(own)[16 * line + 4 * i + place];
    } else if constexpr (kOrder == Order::kSparseRows) {
      // Two lanes hold the tokens of a quad. A step has one quad of each 32 of K.
      const uint32_t* const pairs =
          reinterpret_cast<const uint32_t*>(own) + place / 2 * 16 + place % 2 + 8 * line;
#pragma unroll
      for (int i = 0; i < kLineSteps; ++i) steps[i] = {pairs[2 * i], pairs[2 * i + 32]};
    } else {
#pragma unroll
      for (int i = 0; i < kLineSteps; i += 2) {
        const uint4 words = kOrder == Order::kRows
                                ? reinterpret_cast<const uint4*>(own)[8 * line + 2 * place + i / 2]
                                : fragments(first_token, line * kLineBytes + 32 * i);
        steps[i] = {words.x, words.y}, steps[i + 1] = {words.z, words.w};
      }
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

// A warp copies its own K blocks of the tokens. Its lanes take whole lines, as the L1 is the bound.
template <class Format, int kRows>
class WarpTokens {
  using Block = TokenBlock<Format>;
  static constexpr int kRowLanes = Block::kRowBytes / 16;
  static constexpr bool kBlockScales = Format::kActivations == Activations::kFp8ByBlock;

 public:
  static constexpr int kStageBytes = kRows * Block::kPitch;

  // Lane i looks after the scales of row i.
  __device__ __forceinline__ WarpTokens(const CommonParams& p, uint8_t* stages)
      : p_(p),
        stages_(stages),
        first_(static_cast<const uint8_t*>(p.args.a) + first_row() * p.args.a_pitch + first_byte()),
        scales_(p.a_scales(0) + p.a_scale_offset(min(lane(), p.args.rows - 1) >> p.a_scale_shift)),
        row_scale_(!kBlockScales && p.args.a_scale.data ? *scales_ : 1) {}

  __device__ float row_scale(int token) const { return __shfl_sync(~0u, row_scale_, token); }

  __device__ Block block(int stage) const { return Block(stages_ + stage * kStageBytes); }

  __device__ __forceinline__ void fetch(int k_block, int stage) const {
    const uint8_t* const from = nth(first_, k_block, Block::kRowBytes);
    uint8_t* const to = block(stage).row(first_row()) + first_byte();
#pragma unroll
    for (int row = 0; row < kRows; row += 32 / kRowLanes) {
      if (first_row() + row < p_.args.rows)
        copy_through_l1(to + row * Block::kPitch, from + row * p_.args.a_pitch);
    }
    if (kBlockScales && lane() < p_.args.rows)
      copy_async(&block(stage).scale(lane()), scales_ + k_block * p_.args.a_scale.block_stride);
  }

 private:
  __device__ static int first_row() { return lane() / kRowLanes; }
  __device__ static int first_byte() { return lane() % kRowLanes * 16; }

  // Every other CTA wants the same 16 bytes. Past the L1, or by a bulk copy, they come half as
  // fast.
  __device__ static void copy_through_l1(void* shared, const void* global) {
    asm volatile(
        "cp.async.ca.shared.global [%0], [%1], 16;" ::"r"(cute::cast_smem_ptr_to_uint(shared)),
        "l"(global)
        : "memory");
  }

  const CommonParams& p_;
  uint8_t* const stages_;
  const uint8_t* const first_;
  const float* const scales_;
  const float row_scale_;
};

}  // namespace qgemm
