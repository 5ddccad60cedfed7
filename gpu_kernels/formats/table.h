// What the code around the kernels needs to know of each weight format. It is plain C++, so the
// operators read the same table. docs/layouts.md has the bytes.
#pragma once

#include <cstdint>
#include <iterator>

#include "qgemm.h"

namespace qgemm {

// One expert's arrays, for a weight of N channels by K.
struct PackedSizes {
  int64_t shape[3];    // of the bytes of w; unused axes at the end are 0
  int64_t meta_words;  // 0 if the format has no w_meta
  int64_t scales;      // 0 if they are found by strides

  constexpr int64_t bytes() const { return shape[0] * shape[1] * (shape[2] ? shape[2] : 1); }
};

// What a format multiplies its weights by.
enum class Activations {
  kFp8ByToken,  // FP8 with a scale for each row, or one for all
  kFp8ByBlock,  // FP8 with a scale for each 1 x 128
  k16Bit,       // bf16 or fp16, as they are
};

// What one element of w_scale covers.
enum class ScaleOf { kChannel, kGroupOfChannel, kBlock };

// A set of qgemm_dtypes.
enum Dtypes { kBf16 = 1 << QGEMM_BF16, kFp32 = 1 << QGEMM_FP32, kAnyFloat = 7 };

struct FormatTraits {
  qgemm_format format;
  const char* name;
  Activations activations;
  // The weight is FP8 rows at any pitch, and its scales lie at any strides. Otherwise all of its
  // arrays are contiguous.
  bool strided;
  ScaleOf scale_of;
  int scale_dtypes;
  int n_multiple, k_multiple;
  PackedSizes (*sizes)(int64_t n, int64_t k);

  constexpr bool block_scales() const { return activations == Activations::kFp8ByBlock; }
  constexpr bool takes_block_scales() const { return block_scales() || format == QGEMM_FP8; }
  constexpr bool weight_only() const { return activations == Activations::k16Bit; }
  constexpr int activation_bytes() const { return weight_only() ? 2 : 1; }
  constexpr bool four_bit() const {
    return format != QGEMM_SPARSE_FP8 && sizes(128, 128).bytes() < 128 * 128;
  }

  constexpr bool takes_scales(qgemm_dtype dtype) const {
    return dtype >= QGEMM_BF16 && dtype <= QGEMM_FP32 && scale_dtypes >> dtype & 1;
  }
};

namespace packed_sizes {

constexpr int64_t blocks(int64_t length) { return (length + 127) / 128; }

constexpr PackedSizes rows(int64_t n, int64_t k) { return {{n, k, 0}, 0, 0}; }

constexpr PackedSizes two_of_four(int64_t n, int64_t k) {
  return {{128 * blocks(n), 64 * blocks(k), 0}, 512 * blocks(n) * blocks(k), 128 * blocks(n)};
}

constexpr PackedSizes int4_rows(int64_t n, int64_t k) { return {{n, k / 2, 0}, 0, n * blocks(k)}; }

// Blocks of kBytes. A channel has kGroups scales for each block, or with 0 one for all of K.
template <int kBytes, int kGroups>
constexpr PackedSizes blocked(int64_t n, int64_t k) {
  return {{blocks(n), blocks(k), kBytes}, 0, 128 * blocks(n) * (kGroups ? kGroups * blocks(k) : 1)};
}

}  // namespace packed_sizes

// clang-format off
constexpr FormatTraits kFormats[] = {
    // format           name           activations               strided scale_of                 scale_dtypes   N  K
    {QGEMM_SPARSE_FP8,  "sparse_fp8",  Activations::kFp8ByToken, false, ScaleOf::kChannel,        kFp32,         1, 1,   packed_sizes::two_of_four},
    {QGEMM_FP8,         "fp8",         Activations::kFp8ByToken, true,  ScaleOf::kChannel,        kFp32,         1, 1,   packed_sizes::rows},
    {QGEMM_BLOCK_FP8,   "block_fp8",   Activations::kFp8ByBlock, true,  ScaleOf::kBlock,          kFp32,         1, 1,   packed_sizes::rows},
    {QGEMM_W4A8,        "w4a8",        Activations::kFp8ByToken, false, ScaleOf::kGroupOfChannel, kBf16 | kFp32, 1, 1,   packed_sizes::blocked<8192, 1>},
    {QGEMM_W4A8_SGLANG, "w4a8_sglang", Activations::kFp8ByToken, false, ScaleOf::kGroupOfChannel, kBf16,         8, 128, packed_sizes::int4_rows},
    {QGEMM_MXFP4,       "mxfp4",       Activations::kFp8ByToken, false, ScaleOf::kChannel,        kFp32,         1, 1,   packed_sizes::blocked<8448, 0>},
    {QGEMM_W4A16,       "w4a16",       Activations::k16Bit,      false, ScaleOf::kGroupOfChannel, kAnyFloat,     1, 1,   packed_sizes::blocked<8256, 1>},
    {QGEMM_W4A16_G64,   "w4a16_g64",   Activations::k16Bit,      false, ScaleOf::kGroupOfChannel, kAnyFloat,     1, 1,   packed_sizes::blocked<8320, 2>},
    {QGEMM_W4A16_G32,   "w4a16_g32",   Activations::k16Bit,      false, ScaleOf::kGroupOfChannel, kAnyFloat,     1, 1,   packed_sizes::blocked<8448, 4>},
    {QGEMM_W8A16,       "w8a16",       Activations::k16Bit,      false, ScaleOf::kGroupOfChannel, kAnyFloat,     1, 1,   packed_sizes::blocked<16512, 1>},
    {QGEMM_NVFP4,       "nvfp4",       Activations::k16Bit,      false, ScaleOf::kChannel,        kFp32,         1, 1,   packed_sizes::blocked<9216, 0>},
};
// clang-format on

constexpr int kFormatCount = std::size(kFormats);

constexpr const FormatTraits& traits_of(qgemm_format format) { return kFormats[format]; }

// The C interface has a weight's members twice: in a GEMM's arguments and in qgemm_projection.
inline void set_weight(qgemm_matmul_args& args, const qgemm_projection& weight) {
  args.format = weight.format;
  args.w = weight.w, args.w_pitch = weight.w_pitch, args.w_meta = weight.w_meta;
  args.w_scale = weight.w_scale, args.w_scale_dtype = weight.w_scale_dtype;
  args.bias = weight.bias, args.bias_expert_stride = weight.bias_expert_stride;
  args.bias_dtype = weight.bias_dtype;
}

static_assert(
    [] {
      for (int i = 0; i < kFormatCount; ++i) {
        if (kFormats[i].format != i) return false;
      }
      return true;
    }(),
    "kFormats must be in the order of qgemm_format");

}  // namespace qgemm
