#include "cpu/weights.h"

#include <cmath>

#include "cpu/numbers.h"
#include "formats/table.h"
#include "sizes.h"

namespace qgemm::cpu {

const std::array<float, 256> kE4m3Values = [] {
  std::array<float, 256> values;
  for (int code = 0; code < 256; ++code) values[code] = from_e4m3(code);
  return values;
}();

namespace {

constexpr float kE2m1[8] = {0, 0.5, 1, 1.5, 2, 3, 4, 6};

// One channel's K block.
struct ChannelBlock {
  const qgemm_matmul_args& args;
  int64_t expert, channel, index;

  const uint8_t* bytes(int64_t offset) const {
    return static_cast<const uint8_t*>(args.w) + offset;
  }
  const uint8_t* row() const { return bytes((expert * args.n + channel) * args.w_pitch); }
  // Among all the packed blocks, which lie in the order of experts, channels and K.
  int64_t position() const {
    const int64_t block_row = expert * ceil_div(args.n, kBlockN) + channel / kBlockN;
    return block_row * ceil_div(args.k, kBlockK) + index;
  }
  float group_scale(int64_t at) const {
    return load_float(args.w_scale.data, args.w_scale_dtype, at);
  }
};

float decode_sparse_fp8(const ChannelBlock& block, float* values) {
  const int row = block.channel % kBlockN;
  const uint8_t* kept = block.bytes(block.position() * 8192 + row % 64 * 128 + row / 64 * 64);
  const uint32_t* meta = static_cast<const uint32_t*>(block.args.w_meta) + block.position() * 512 +
                         row / 16 * 32 + row % 8 * 4 + row / 8 % 2;
  std::fill_n(values, kBlockK, 0.0f);
  for (int word = 0; word < 4; ++word) {
    // Each two bits give one kept value's position in its quad.
    const uint32_t positions = meta[word / 2 * 256 + word % 2 * 2];
    for (int i = 0; i < 16; ++i) {
      values[32 * word + i / 2 * 4 + (positions >> 2 * i & 3)] = kE4m3Values[kept[16 * word + i]];
    }
  }
  return 1;
}

float decode_fp8(const ChannelBlock& block, float* values) {
  const int64_t first = block.index * kBlockK, count = std::min(kBlockK, block.args.k - first);
  const uint8_t* codes = block.row() + first;
  // Many other rows are read before this one's next block, so the processor sees no stream.
  for (int line = 0; line < kBlockK; line += 64) __builtin_prefetch(codes + kBlockK + line, 0, 2);
  for (int i = 0; i < count; ++i) values[i] = kE4m3Values[codes[i]];
  return 1;
}

float decode_block_fp8(const ChannelBlock& block, float* values) {
  decode_fp8(block, values);
  return scale_at(block.args.w_scale, block.expert, block.channel / kBlockN, block.index);
}

float decode_w4a8(const ChannelBlock& block, float* values) {
  constexpr float kZigzag[16] = {0, -1, 1, -2, 2, -3, 3, -4, 4, -5, 5, -6, 6, -7, 7, -8};
  const int row = block.channel % kBlockN, shift = row / 8 % 2 * 4;
  const uint8_t* codes =
      block.bytes(block.position() * 8192 + row / 64 * 4096 + row / 16 % 4 * 512 + row % 8 * 64);
  for (int k = 0; k < kBlockK; k += 4) {
    const uint8_t* word = codes + k / 64 * 2048 + k / 4 % 4 * 16 + k / 16 % 4 * 4;
    for (int i = 0; i < 4; ++i) values[k + i] = kZigzag[word[i] >> shift & 15];
  }
  return block.group_scale(block.position() * kBlockN + row);
}

float decode_w4a8_sglang(const ChannelBlock& block, float* values) {
  const uint8_t* codes = block.row() + block.index * kBlockK / 2;
  for (int i = 0; i < kBlockK / 2; ++i) {
    values[2 * i] = static_cast<int8_t>(codes[i] << 4) >> 4;
    values[2 * i + 1] = static_cast<int8_t>(codes[i]) >> 4;
  }
  const int64_t blocks = block.args.k / kBlockK, together = blocks % 4 ? 1 : 4;
  const int64_t scale_row = (block.expert * blocks + block.index) / together;
  return block.group_scale((scale_row * block.args.n + block.channel) * together +
                           block.index % together);
}

float decode_mxfp4(const ChannelBlock& block, float* values) {
  const int row = block.channel % kBlockN, slab = row / 64, h = row / 8 % 2;
  const int quad = row / 16 % 4 * 8 + row % 8;  // four threads share a channel
  const auto* words = reinterpret_cast<const uint32_t*>(block.bytes(block.position() * 8448));
  const uint32_t exponents = words[2048 + 32 * slab + quad];
  for (int step = 0; step < 4; ++step) {
    const int exponent = exponents >> 4 * (2 * step + h) & 15;
    const float factor = exponent == 15 ? NAN : (1 << exponent) / 256.0f;
    for (int q = 0; q < 4; ++q) {
      const uint32_t word =
          words[1024 * slab + step / 2 * 512 + 4 * (4 * quad + q) + step % 2 * 2 + h];
      for (int i = 0; i < 8; ++i) {
        const bool negative = word >> (i % 4 * 8 + (i < 4 ? 7 : 3)) & 1;
        values[32 * step + i / 4 * 16 + 4 * q + i % 4] =
            kE2m1[word >> 4 * i & 7] * factor * (1 - 2 * negative);
      }
    }
  }
  return 1;
}

// A channel in a weight-only block, of which four threads of the GEMM hold 16-bit fragments.
struct Fragments {
  const uint8_t* bytes;
  int slab, quad, h;

  explicit Fragments(const ChannelBlock& block)
      : bytes(block.bytes(block.position() * traits_of(block.args.format).sizes(1, 1).bytes())),
        slab(block.channel / 64 % 2),
        quad(block.channel / 16 % 4 * 8 + block.channel % 8),
        h(block.channel / 8 % 2) {}

  // Among arrays that are [slab, quad].
  int quad_of_block() const { return 32 * slab + quad; }

  // The 16 bits that hold the value at `k`. `word` counts among its thread's, in parts of four.
  template <int kParts>
  uint32_t half_word(int k, int word) const {
    const int thread = 4 * quad + k / 2 % 4;
    const uint8_t* at = bytes + ((slab * kParts + word / 4) * 128 + thread) * 16 + word % 4 * 4;
    return at[k % 2 * 2] | at[k % 2 * 2 + 1] << 8;
  }
};

template <int kBits, int kGroups>
float decode_integers(const ChannelBlock& block, float* values) {
  constexpr int kMask = (1 << kBits) - 1, kLength = kBlockK / kGroups;
  const Fragments own(block);
  const uint8_t* zero_points = own.bytes + kBlockN * kBlockK * kBits / 8;
  for (int g = 0; g < kGroups; ++g) {
    const int index = 2 * (own.quad_of_block() * kGroups + g) + own.h;
    const int zero = zero_points[index * kBits / 8] >> index * kBits % 8 & kMask;
    const float scale = block.group_scale(block.position() * kBlockN * kGroups + index);
    for (int k = g * kLength; k < (g + 1) * kLength; ++k) {
      const uint32_t bits =
          kBits == 8 ? own.half_word<4>(k, k / 8) : own.half_word<2>(k, k / 16) >> k / 8 % 2 * 8;
      values[k] = (int(bits >> kBits * own.h & kMask) - zero) * scale;
    }
  }
  return 1;
}

float decode_nvfp4(const ChannelBlock& block, float* values) {
  constexpr int kSigns[] = {13, 12, 15, 14};
  const Fragments own(block);
  const uint8_t* scales = own.bytes + kBlockN * kBlockK / 2 + 16 * own.quad_of_block();
  for (int k = 0; k < kBlockK; ++k) {
    const int step = k / 16, i = k / 8 % 2 * 2 + own.h;
    const uint32_t bits = own.half_word<2>(k, step);
    values[k] = kE2m1[bits >> 3 * i & 7] * (bits >> kSigns[i] & 1 ? -1 : 1) *
                kE4m3Values[scales[step / 2 * 4 + 2 * own.h + step % 2]];
  }
  return 1;
}

float sparse_fp8_channel_scale(const qgemm_matmul_args& args, int64_t expert, int64_t channel) {
  const int64_t interleaved = channel / 16 * 16 + channel % 8 * 2 + channel / 8 % 2;
  const auto* scales = static_cast<const float*>(args.w_scale.data);
  return scales[expert * round_up(args.n, kBlockN) + interleaved];
}

float fp8_channel_scale(const qgemm_matmul_args& args, int64_t expert, int64_t channel) {
  return scale_at(args.w_scale, expert, channel, 0);
}

float padded_channel_scale(const qgemm_matmul_args& args, int64_t expert, int64_t channel) {
  return static_cast<const float*>(args.w_scale.data)[expert * round_up(args.n, kBlockN) + channel];
}

struct Decoder {
  float (*block)(const ChannelBlock&, float* values);
  // Only for a format that scales whole channels.
  float (*channel_scale)(const qgemm_matmul_args&, int64_t expert, int64_t channel) = nullptr;
};

constexpr Decoder decoder_of(qgemm_format format) {
  switch (format) {
    case QGEMM_SPARSE_FP8:
      return {decode_sparse_fp8, sparse_fp8_channel_scale};
    case QGEMM_FP8:
      return {decode_fp8, fp8_channel_scale};
    case QGEMM_BLOCK_FP8:
      return {decode_block_fp8};
    case QGEMM_W4A8:
      return {decode_w4a8};
    case QGEMM_W4A8_SGLANG:
      return {decode_w4a8_sglang};
    case QGEMM_MXFP4:
      return {decode_mxfp4, padded_channel_scale};
    case QGEMM_W4A16:
      return {decode_integers<4, 1>};
    case QGEMM_W4A16_G64:
      return {decode_integers<4, 2>};
    case QGEMM_W4A16_G32:
      return {decode_integers<4, 4>};
    case QGEMM_W8A16:
      return {decode_integers<8, 1>};
    case QGEMM_NVFP4:
      return {decode_nvfp4, padded_channel_scale};
  }
  return {};
}

static_assert(
    [] {
      for (const FormatTraits& format : kFormats) {
        const Decoder decoder = decoder_of(format.format);
        const bool scales_channels = format.scale_of == ScaleOf::kChannel;
        if (!decoder.block || scales_channels == !decoder.channel_scale) return false;
      }
      return true;
    }(),
    "each format of formats/table.h needs a decoder, with channel_scale if it scales channels");

}  // namespace

float decode_block(const qgemm_matmul_args& args, int64_t expert, int64_t channel, int64_t block,
                   float* values) {
  return decoder_of(args.format).block({args, expert, channel, block}, values);
}

float channel_scale(const qgemm_matmul_args& args, int64_t expert, int64_t channel) {
  const auto scale_of_channel = decoder_of(args.format).channel_scale;
  return scale_of_channel ? scale_of_channel(args, expert, channel) : 1;
}

}  // namespace qgemm::cpu
