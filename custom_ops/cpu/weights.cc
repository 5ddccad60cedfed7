#include "cpu/weights.h"

#include "cpu/numbers.h"
#include "sizes.h"

namespace qgemm::cpu {

const std::array<float, 256> kE4m3Values = [] {
  std::array<float, 256> values;
  for (int code = 0; code < 256; ++code) values[code] = from_e4m3(code);
  return values;
}();

namespace {

struct Block {
  const qgemm_matmul_args& args;
  int64_t expert, channel, index;

  const uint8_t* bytes(int64_t offset) const {
    return static_cast<const uint8_t*>(args.w) + offset;
  }
  const uint8_t* row() const { return bytes((expert * args.n + channel) * args.w_pitch); }
  int64_t tile() const {
    const int64_t tile_row = expert * ceil_div(args.n, kBlock) + channel / kBlock;
    return tile_row * ceil_div(args.k, kBlock) + index;
  }
  float int4_scale(int64_t at) const {
    return load_float(args.w_scale.data, args.w_scale_dtype, at);
  }
};

float decode_sparse_fp8(const Block& block, float* values) {
  const int row = block.channel % kBlock;
  const uint8_t* kept = block.bytes(block.tile() * 8192 + row % 64 * 128 + row / 64 * 64);
  const uint32_t* meta = static_cast<const uint32_t*>(block.args.w_meta) + block.tile() * 512 +
                         row / 16 * 32 + row % 8 * 4 + row / 8 % 2;
  std::fill_n(values, kBlock, 0.0f);
  for (int word = 0; word < 4; ++word) {
    // Each two bits give one kept value's position in its quad.
    const uint32_t positions = meta[word / 2 * 256 + word % 2 * 2];
    for (int i = 0; i < 16; ++i) {
      values[32 * word + i / 2 * 4 + (positions >> 2 * i & 3)] = kE4m3Values[kept[16 * word + i]];
    }
  }
  return 1;
}

float decode_fp8(const Block& block, float* values) {
  const int64_t first = block.index * kBlock, count = std::min(kBlock, block.args.k - first);
  const uint8_t* codes = block.row() + first;
  for (int i = 0; i < count; ++i) values[i] = kE4m3Values[codes[i]];
  return 1;
}

float decode_block_fp8(const Block& block, float* values) {
  decode_fp8(block, values);
  return scale_at(block.args.w_scale, block.expert, block.channel / kBlock, block.index);
}

float decode_w4a8(const Block& block, float* values) {
  constexpr float kZigzag[16] = {0, -1, 1, -2, 2, -3, 3, -4, 4, -5, 5, -6, 6, -7, 7, -8};
  const int row = block.channel % kBlock, shift = row / 8 % 2 * 4;
  const uint8_t* codes =
      block.bytes(block.tile() * 8192 + row / 64 * 4096 + row / 16 % 4 * 512 + row % 8 * 64);
  for (int k = 0; k < kBlock; k += 4) {
    const uint8_t* word = codes + k / 64 * 2048 + k / 4 % 4 * 16 + k / 16 % 4 * 4;
    for (int i = 0; i < 4; ++i) values[k + i] = kZigzag[word[i] >> shift & 15];
  }
  return block.int4_scale(block.tile() * kBlock + row);
}

float decode_w4a8_sglang(const Block& block, float* values) {
  const uint8_t* codes = block.row() + block.index * kBlock / 2;
  for (int i = 0; i < kBlock / 2; ++i) {
    values[2 * i] = static_cast<int8_t>(codes[i] << 4) >> 4;
    values[2 * i + 1] = static_cast<int8_t>(codes[i]) >> 4;
  }
  const int64_t blocks = block.args.k / kBlock, together = blocks % 4 ? 1 : 4;
  const int64_t scale_row = (block.expert * blocks + block.index) / together;
  return block.int4_scale((scale_row * block.args.n + block.channel) * together +
                          block.index % together);
}

}  // namespace

float decode_block(const qgemm_matmul_args& args, int64_t expert, int64_t channel, int64_t block,
                   float* values) {
  // In the order of qgemm_format.
  static constexpr float (*kDecoders[])(const Block&, float*) = {
      decode_sparse_fp8, decode_fp8, decode_block_fp8, decode_w4a8, decode_w4a8_sglang};
  return kDecoders[args.format]({args, expert, channel, block}, values);
}

float channel_scale(const qgemm_matmul_args& args, int64_t expert, int64_t channel) {
  if (args.format == QGEMM_FP8) return scale_at(args.w_scale, expert, channel, 0);
  if (args.format != QGEMM_SPARSE_FP8) return 1;
  const int64_t interleaved = channel / 16 * 16 + channel % 8 * 2 + channel / 8 % 2;
  const auto* scales = static_cast<const float*>(args.w_scale.data);
  return scales[expert * round_up(args.n, kBlock) + interleaved];
}

}  // namespace qgemm::cpu
