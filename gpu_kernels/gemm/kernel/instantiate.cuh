// Compiles the skeleton for one format and tile shape, and launches it.
#pragma once

#include "gemm/epilogue/gated.cuh"
#include "gemm/kernel/kernel.cuh"
#include "gemm/kernel/lone_loops.cuh"
#include "gemm/kernel/tensor_map.h"
#include "gemm/plan/fitted_costs.h"
#include "gemm/tokens/resident.cuh"

namespace qgemm {

// CUDA 12's ptxas needs more registers, and so gets smaller tiles or fewer warps.
constexpr bool kCuda12 = __CUDACC_VER_MAJOR__ < 13;

inline Params make_params(const Gemm& args, const Plan& plan, bool any_width) {
  Params p = {{args, plan}};
  const Array tokens = {args.a,      CU_TENSOR_MAP_DATA_TYPE_UINT8, 1, args.rows, p.a_row_bytes,
                        args.a_pitch};
  const bool by_tma = !args.source_rows && args.fusion != Fusion::kBySlot;
  for (int map = 0; by_tma && kChunkRows << map <= plan.tile_rows; ++map) {
    p.tokens[map] = tensor_map(tokens, kChunkRows << map, kLineBytes);
  }
  p.by_tile_channels = p.tile_channels = plan.variant->channels;
  const int columns = p.out_columns;
  p.out_aligned = (reinterpret_cast<uintptr_t>(args.out) | 2 * columns) % QGEMM_ALIGNMENT == 0;
  // Single rows, and rows of FP8, are stored by the writers' lanes.
  if (p.out_aligned && args.fusion != Fusion::kBySlot && !args.out_scales) {
    Array out = {args.out, CU_TENSOR_MAP_DATA_TYPE_UINT16, 1, args.rows, columns, 2 * columns};
    if (any_width && columns % p.tile_channels) p.cut_chunk = tensor_map(out, kChunkRows, kSlab);
    if (any_width && p.tile_channels < columns) {
      out.planes = columns / p.tile_channels;
      out.columns = p.tile_channels, out.plane_bytes = 2 * p.tile_channels;
    }
    p.out_chunk = tensor_map(out, kChunkRows, kSlab);
    if (plan.tile_rows >= kStoreRows) p.out_buffer = tensor_map(out, kStoreRows, kSlab);
  }
  p.a_scales_in_columns =
      (args.a_scale.row_stride == 1 || args.rows == 1) && p.a_scale_shift == 0 && !args.source_rows;
  p.channel_tiles = ceil_div(args.n, plan.variant->channels);
  p.dense_cuts = {unsigned(ceil_div(args.rows, plan.row_spacing)),
                  unsigned(ceil_div(args.rows, plan.variant->row_step))};
  p.by_row_spacing = cutlass::FastDivmod(plan.row_spacing);
  p.by_band_tiles = cutlass::FastDivmod(band_of(plan.variant->channels) * p.channel_tiles);
  for (int i = 0; i <= plan.splits; ++i) p.block_cuts[i] = p.k_blocks * i / plan.splits;
  for (int bit = 0; bit < 32; bit += plan.splits) p.every_splits_bits |= 1u << bit;
  return p;
}

template <class Tile>
void launch_gemm(const Gemm& args, const Plan& plan, void* stream) {
  // This also gives a new thread the context that making a tensor map needs.
  allow_shared_bytes<gemm_kernel<Tile>, shared_bytes_per_cta(1)>();
  Params p = make_params(args, plan, Tile::kAnyWidth);
  Tile::Format::describe(p);
  launch(gemm_kernel<Tile>,
         {unsigned(plan.ctas), kThreads, plan.shared_bytes, unsigned(plan.splits)}, stream, p);
}

// A variant has costs of its own, or shares those of the one that is `like` it.
template <class Format, int kChannels, int kMaxRows, int kCtasPerSm>
Variant instantiate(const std::string& name, const std::string& like = "",
                    int channels = kChannels) {
  using Shape = Tile<Format, kChannels, kMaxRows, kCtasPerSm>;
  static_assert(kMaxRows < kChunkRows << kTokenMaps, "the token boxes must add up to a tile");
  return {.name = name,
          .fusion = Shape::kFusion,
          .channels = channels,
          .max_rows = kMaxRows,
          .row_step = Shape::kRowStep,
          .max_splits = Shape::kSplitsK ? kMaxSplits : 1,
          .ctas_per_sm = kCtasPerSm,
          .takes_turns = Shape::kTakesTurns,
          .stores_fp8 = Shape::kStoresFp8,
          .activations = Format::kActivations,
          .control_bytes = sizeof(Shape),
          .stage_head_bytes = Shape::kTokensOffset,
          .token_lines = Format::Mma::kLines,
          .weight_bytes = Format::kWeightBytes,
          .cost = variant_costs().at(like.empty() ? name : like),
          .serves = Format::serves,
          .launch = launch_gemm<Shape>};
}

// `tiles(mma, name)` lists the kernels of one dtype. Those of fp16 have the costs of bf16's.
template <class Tiles>
Variants in_both_dtypes(const std::string& name, Tiles tiles) {
  return tiles(Bf16Mma{}, name) + tiles(Fp16Mma{}, name + " fp16");
}

}  // namespace qgemm
