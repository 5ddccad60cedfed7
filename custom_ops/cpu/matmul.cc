// One blocked GEMM for all formats. A tile of the output takes K a block at a time: both operands
// are decoded to float, multiplied, scaled and added to the tile's totals.
#include "cpu/matmul.h"

#include "cpu/groups.h"
#include "cpu/numbers.h"
#include "cpu/parallel.h"
#include "cpu/weights.h"
#include "formats/table.h"
#include "sizes.h"

namespace qgemm::cpu {
namespace {

// A patch's sums fill 12 of AVX's 16 registers. Rows lie along the lanes, so weights are decoded
// in the order in which they are stored.
constexpr int kLanes = 8, kPatchVectors = 2;
constexpr int kPatchRows = kPatchVectors * kLanes, kPatchChannels = 6;
constexpr int64_t kTileRows = 16 * kPatchRows, kTileChannels = 32 * kPatchChannels;

using Lanes = float __attribute__((vector_size(kLanes * sizeof(float)), may_alias));

struct alignas(64) RowStrip {
  float values[kBlockK][kPatchRows];
  float scales[kPatchRows];
  float totals[kTileChannels][kPatchRows];
};

struct ChannelStrip {
  float values[kPatchChannels][kBlockK];
  float scales[kPatchChannels];
};

struct Tile {
  Group group;
  int64_t first_channel, channels;
};

QGEMM_ALSO_FOR("fma")
void accumulate_patch(RowStrip& rows, const ChannelStrip& weights, int first_channel, int depth) {
  Lanes sums[kPatchChannels][kPatchVectors] = {};
  for (int k = 0; k < depth; ++k) {
    const auto* x = reinterpret_cast<const Lanes*>(rows.values[k]);
    for (int c = 0; c < kPatchChannels; ++c) {
      for (int v = 0; v < kPatchVectors; ++v) sums[c][v] += x[v] * weights.values[c][k];
    }
  }
  const auto* row_scales = reinterpret_cast<const Lanes*>(rows.scales);
  for (int c = 0; c < kPatchChannels; ++c) {
    auto* totals = reinterpret_cast<Lanes*>(rows.totals[first_channel + c]);
    for (int v = 0; v < kPatchVectors; ++v) {
      totals[v] += sums[c][v] * (row_scales[v] * weights.scales[c]);
    }
  }
}

float activation_scale(const qgemm_matmul_args& args, int64_t expert, int64_t row, int64_t block) {
  if (!args.a_scale.data) return 1;
  if (args.grouping != QGEMM_MASKED) expert = 0;
  const int64_t first_row = expert * (args.rows / args.experts);
  return scale_at(args.a_scale, expert, (row - first_row) / args.a_scale_rows, block);
}

void decode_rows(const qgemm_matmul_args& args, const Group& group, int64_t block, int depth,
                 RowStrip* strips) {
  const bool weight_only = traits_of(args.format).weight_only();
  for (int64_t r = 0; r < group.rows; ++r) {
    const int64_t row = group.first_row + r, lane = r % kPatchRows;
    const auto* bytes = static_cast<const uint8_t*>(args.a) + row * args.a_pitch;
    RowStrip& strip = strips[r / kPatchRows];
    for (int64_t k = 0, at = block * kBlockK; k < depth; ++k, ++at) {
      strip.values[k][lane] =
          weight_only ? load_float(bytes, args.a_dtype, at) : kE4m3Values[bytes[at]];
    }
    strip.scales[lane] = traits_of(args.format).block_scales()
                             ? activation_scale(args, group.expert, row, block)
                             : 1;
  }
}

QGEMM_ALSO_FOR("fma")
void store_tile(const qgemm_matmul_args& args, const Tile& tile, const RowStrip* strips) {
  const int64_t expert = tile.group.expert;
  float scales[kTileChannels], biases[kTileChannels];
  for (int c = 0; c < tile.channels; ++c) {
    const int64_t channel = tile.first_channel + c;
    const int64_t bias_at = expert * args.bias_expert_stride + channel;
    scales[c] = channel_scale(args, expert, channel);
    biases[c] = args.bias ? load_float(args.bias, args.bias_dtype, bias_at) : 0;
  }
  for (int64_t r = 0; r < tile.group.rows; ++r) {
    const int64_t row = tile.group.first_row + r;
    const float row_scale =
        traits_of(args.format).block_scales() ? 1 : activation_scale(args, expert, row, 0);
    for (int c = 0; c < tile.channels; ++c) {
      const float total = strips[r / kPatchRows].totals[c][r % kPatchRows];
      store_float(args.out, args.out_dtype, row * args.n + tile.first_channel + c,
                  std::fma(total * row_scale, scales[c], biases[c]));
    }
  }
}

void multiply_tile(const qgemm_matmul_args& args, const Tile& tile) {
  std::vector<RowStrip> strips(ceil_div(tile.group.rows, kPatchRows));
  ChannelStrip weights = {};
  for (int64_t block = 0; block * kBlockK < args.k; ++block) {
    const int depth = std::min(kBlockK, args.k - block * kBlockK);
    decode_rows(args, tile.group, block, depth, strips.data());
    for (int first = 0; first < tile.channels; first += kPatchChannels) {
      for (int c = 0; c < kPatchChannels && first + c < tile.channels; ++c) {
        const int64_t channel = tile.first_channel + first + c;
        weights.scales[c] =
            decode_block(args, tile.group.expert, channel, block, weights.values[c]);
      }
      for (RowStrip& strip : strips) accumulate_patch(strip, weights, first, depth);
    }
  }
  store_tile(args, tile, strips.data());
}

}  // namespace

void matmul(const qgemm_matmul_args& args) {
  std::vector<Group> row_tiles;
  int64_t patch_rows = 0;
  for (const auto& [expert, first_row, rows] : list_groups(args)) {
    for (int64_t r = 0; r < rows; r += kTileRows) {
      row_tiles.push_back({expert, first_row + r, std::min(kTileRows, rows - r)});
    }
    patch_rows += ceil_div(rows, kPatchRows);
  }
  if (row_tiles.empty()) return;

  const int64_t channel_tiles = ceil_div(args.n, kTileChannels);
  // About a cycle for each weight, to decode it and again for each strip of rows.
  const int64_t cost =
      std::min<int64_t>(args.n, kTileChannels) * args.k * (1 + patch_rows / row_tiles.size());
  parallel_for(row_tiles.size() * channel_tiles, cost, [&](int64_t i) {
    const int64_t first_channel = i % channel_tiles * kTileChannels;
    multiply_tile(args, {row_tiles[i / channel_tiles], first_channel,
                         std::min(kTileChannels, args.n - first_channel)});
  });
}

}  // namespace qgemm::cpu
