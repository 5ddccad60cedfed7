// Scales a consumer's sums, adds the bias, rounds once, and writes them out transposed.
//
// Chunks of 16 tokens pass through a small ring in shared memory. The copy engine drains it while
// the next chunks are converted, and its last slots while the next tile is multiplied.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cutlass/arch/barrier.h>

#include <cute/arch/copy_sm90.hpp>

#include "gemm/params.h"

namespace qgemm {

template <class Format, int kSlabs>
class Epilogue {
 public:
  __device__ Epilogue(const Params& p, uint8_t* shared, int consumer)
      : p_(p),
        slots_(shared + p.plan.stages * p.plan.stage_bytes +
               consumer * p.plan.store_slots * kSlotBytes),
        consumer_(consumer) {}

  // Fetches a tile's scales and bias during its main loop, which has no registers to hold them.
  __device__ void prefetch(const Work& work) const {
    const auto touch = [](const void* data) {
      asm volatile("prefetch.global.L1 [%0];" ::"l"(data));
    };
    const int channel = min(work.first_channel + int(threadIdx.x), p_.args.n - 1);
    if (has_token_scales()) touch(token_scale(work, threadIdx.x));
    if constexpr (Format::kChannelScales) touch(Format::channel_scale(p_, work.expert, channel));
    if (p_.args.bias) touch(bias_address(work.expert, channel));
  }

  // Writes the chunks that are set in the mask `chunks`.
  template <int kSize>
  __device__ __forceinline__ void store(const float (&sums)[kSlabs][kSize], const Work& work,
                                        unsigned chunks) {
    const int first_channel = work.first_channel + consumer_ * kSlabs * kSlab;
    float token_scales[ceil_div(2 * kSize, 32)];  // spread over the lanes
#pragma unroll
    for (int i = 0; i < ceil_div(2 * kSize, 32); ++i) {
      token_scales[i] = has_token_scales() ? *token_scale(work, 32 * i + lane()) : 1.f;
    }
    Affine channels[kSlabs][2];
#pragma unroll
    for (int i = 0; i < 2 * kSlabs; ++i) {
      channels[i / 2][i % 2] =
          affine(work.expert, first_channel + i / 2 * kSlab + i % 2 * 8 + fragment_channel());
    }

#pragma unroll
    for (int chunk = 0; chunk < kSize / 8; ++chunk) {
      if (!(chunks >> chunk & 1)) continue;
      float tokens[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int token = chunk * kChunk + i / 2 * 8 + i % 2 + fragment_token();
        tokens[i] = __shfl_sync(~0u, token_scales[chunk / 2], token);
      }
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        stage(sums[slab] + 8 * chunk, tokens, channels[slab], slot() + slab * kSlabChunkBytes);
      }
      flush(work.first_row + chunk * kChunk, work.rows - chunk * kChunk, first_channel);
    }
  }

  // Shared memory must outlive the copies that read it.
  __device__ void finish() const { cute::tma_store_wait<0>(); }

 private:
  static constexpr int kSlotBytes = kSlabs * kSlabChunkBytes;

  struct Affine {
    float scale, bias;
  };

  __device__ bool has_token_scales() const { return !Format::kBlockScales && p_.args.a_scale.data; }

  __device__ const float* token_scale(const Work& work, int token) const {
    return p_.a_scale(work.expert, work.first_row + min(token, work.rows - 1));
  }

  __device__ const void* bias_address(int expert, int channel) const {
    return static_cast<const uint8_t*>(p_.args.bias) +
           (expert * p_.args.bias_expert_stride + channel) *
               (p_.args.bias_dtype == QGEMM_FP32 ? 4 : 2);
  }

  __device__ Affine affine(int expert, int channel) const {
    channel = min(channel, p_.args.n - 1);
    Affine result = {Format::kUnit, 0.f};
    if constexpr (Format::kChannelScales)
      result.scale = *Format::channel_scale(p_, expert, channel);
    if (p_.args.bias) {
      const void* bias = bias_address(expert, channel);
      result.bias = p_.args.bias_dtype == QGEMM_FP32 ? *static_cast<const float*>(bias)
                    : p_.args.bias_dtype == QGEMM_FP16
                        ? __half2float(*static_cast<const __half*>(bias))
                        : __bfloat162float(*static_cast<const __nv_bfloat16*>(bias));
    }
    return result;
  }

  __device__ uint32_t round_pair(float low, float high) const {
    uint32_t pair;
    if (p_.args.out_dtype == QGEMM_FP16) {
      asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    } else {
      asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    }
    return pair;
  }

  __device__ uint8_t* slot() const { return slots_ + slot_ * kSlotBytes; }

  // A staged slab is [16 tokens, 8 pieces of 8 channels], swizzled for the copy engine.
  __device__ static int piece_offset(int token, int piece) {
    return token * 128 + (piece ^ token % 8) * 16;
  }

  __device__ __forceinline__ void stage(const float* sums, const float (&tokens)[4],
                                        const Affine (&channels)[2], uint8_t* slab) const {
    uint32_t pairs[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const auto [scale, bias] = channels[i % 2];
      pairs[i] = round_pair(fmaf(sums[2 * i] * tokens[i / 2 * 2], scale, bias),
                            fmaf(sums[2 * i + 1] * tokens[i / 2 * 2 + 1], scale, bias));
    }
    const int token = lane() / 16 * 8 + lane() % 8;
    const int piece = warpgroup_thread() / 32 * 2 + lane() / 8 % 2;
    cute::SM90_U16x8_STSM_T::copy(
        pairs[0], pairs[1], pairs[2], pairs[3],
        *reinterpret_cast<cute::uint128_t*>(slab + piece_offset(token, piece)));
  }

  // Sends the current slot on its way, and makes sure that the next one is free.
  __device__ __forceinline__ void flush(int row, int rows, int channel) {
    const bool leader = warpgroup_thread() == 0;
    cute::tma_store_fence();
    if (leader) await_next_slot();
    cutlass::arch::NamedBarrier::sync(128, consumer_);
    if (rows < kChunk || !p_.out_aligned) {
      store_by_threads(row, rows, channel);
    } else if (leader) {
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        cute::SM90_TMA_STORE_3D::copy(&p_.out, slot() + slab * kSlabChunkBytes,
                                      channel + slab * kSlab, row, 0);
      }
    }
    if (leader) cute::tma_store_arrive();
    if (++slot_ == p_.plan.store_slots) slot_ = 0;
  }

  __device__ void await_next_slot() const {
    if (p_.plan.store_slots >= 6) {
      cute::tma_store_wait<4>();
    } else if (p_.plan.store_slots >= 4) {
      cute::tma_store_wait<2>();
    } else {
      cute::tma_store_wait<0>();
    }
  }

  // The copy engine cannot stop at a group's last row, nor write rows that are not aligned.
  __device__ __forceinline__ void store_by_threads(int row, int rows, int channel) const {
    const int token = warpgroup_thread() / 8, piece = warpgroup_thread() % 8, n = p_.args.n;
    if (token >= rows) return;
    const uint8_t* from = slot() + piece_offset(token, piece);
    uint16_t* const to = static_cast<uint16_t*>(p_.args.out) + int64_t{row + token} * n;
    channel += 8 * piece;
#pragma unroll 1
    for (int slab = 0; slab < kSlabs && channel < n; ++slab) {
      if (p_.out_aligned) {
        *reinterpret_cast<uint4*>(to + channel) = *reinterpret_cast<const uint4*>(from);
      } else {
#pragma unroll 1
        for (int i = 0; i < min(8, n - channel); ++i) {
          to[channel + i] = reinterpret_cast<const uint16_t*>(from)[i];
        }
      }
      from += kSlabChunkBytes, channel += kSlab;
    }
  }

  const Params& p_;
  uint8_t* const slots_;
  const int consumer_;
  int slot_ = 0;
};

}  // namespace qgemm
