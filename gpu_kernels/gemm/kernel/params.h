// What a GEMM kernel is given, and the work items that it passes between its warps.
#pragma once

#include <cuda.h>
#include <cutlass/fast_math.h>

#include <cute/arch/cluster_sm90.hpp>

#include "gemm/plan/plan.h"

namespace qgemm {

constexpr int kTokenMaps = 5;  // boxes of 16, 32, 64, 128 and 256 rows add up to any tile

// Row tiles in a band, so that a wave of 132 tiles is about square. Neither divides 132, or an SM
// would get the same row tile, longer or shorter than the rest, in every wave.
__host__ __device__ constexpr unsigned band_of(int channels) { return channels > kBlockN ? 16 : 8; }

// How a group's steps of rows are dealt to its row tiles: the first `longer` have one more.
struct RowCuts {
  unsigned count, each, longer;

  RowCuts() = default;
  __host__ __device__ RowCuts(unsigned tiles, unsigned steps)
      : count(tiles), each(steps / tiles), longer(steps % tiles) {}
};

// All that the kernel for few rows is given.
struct CommonParams {
  Gemm args;
  Plan plan;
  int n_blocks, k_blocks;
  int capacity;  // rows set aside for each expert; 0 unless masked
  int a_row_bytes, out_columns;
  int a_scale_shift;  // log2 of the rows that share a scale

  CommonParams(const Gemm& gemm, const Plan& plan)
      : args(gemm),
        plan(plan),
        n_blocks(ceil_div(gemm.n, kBlockN)),
        k_blocks(ceil_div(gemm.k, kBlockK)),
        capacity(gemm.grouping == QGEMM_MASKED ? gemm.rows / gemm.experts : 0),
        a_row_bytes(gemm.k * traits_of(gemm.format).activation_bytes()),
        out_columns(gemm.fusion == Fusion::kGated ? gemm.n / 2 : gemm.n),
        a_scale_shift(gemm.a_scale_rows == 1 << 7 ? 7 : 0) {
    if (gemm.grouping != QGEMM_MASKED) args.a_scale.expert_stride = 0;
  }

  // An activation's scale for K block 0 is a_scales(expert)[a_scale_offset(scale_row(expert,
  // row))].
  __device__ int scale_row(int expert, int row) const {
    return args.source_rows ? args.source_rows[row] : (row - expert * capacity) >> a_scale_shift;
  }

  __device__ const float* a_scales(int expert) const {
    return static_cast<const float*>(args.a_scale.data) + expert * args.a_scale.expert_stride;
  }

  __device__ int64_t a_scale_offset(int scale_row) const {
    int64_t offset;  // in a loop, the compiler would make this a product of 64 bits by 64
    asm("mul.wide.s32 %0, %1, %2;"
        : "=l"(offset)
        : "r"(scale_row), "r"(int(args.a_scale.row_stride)));
    return offset;
  }

  // The scale of a channel, or of a block of channels, for K block 0.
  __device__ const float* w_scale(int expert, int row) const {
    return static_cast<const float*>(args.w_scale.data) + expert * args.w_scale.expert_stride +
           row * args.w_scale.row_stride;
  }
};

struct Params : CommonParams {
  int tile_channels, channel_tiles;
  RowCuts dense_cuts;
  cutlass::FastDivmod by_row_spacing, by_band_tiles, by_tile_channels;
  int block_cuts[kMaxSplits + 1];  // where each CTA of a cluster starts along K
  unsigned every_splits_bits;      // bits 0, splits, 2 splits...
  bool out_aligned;                // every row of the output starts on 16 bytes
  bool a_scales_in_columns;        // those of one K block lie side by side
  CUtensorMap weights, weight_scales, tokens[kTokenMaps], out_chunk, out_buffer;
  CUtensorMap cut_chunk;  // for a tile of any width that N cuts short
};

// One output tile. No rows means that there is no more work.
struct Work {
  int expert, first_row, rows, first_channel;
};

// 128 channels by 128 of K.
struct WeightBlock {
  int expert, n, k;  // counted in blocks

  // Its position in the blocked layouts, [E, T(N), T(K)].
  __device__ int64_t index(const CommonParams& p) const {
    return static_cast<int64_t>(expert * p.n_blocks + n) * p.k_blocks + k;
  }
};

__device__ inline int lane() { return threadIdx.x % 32; }
__device__ inline int warpgroup_thread() { return threadIdx.x % 128; }

// A thread's first accumulator in a wgmma's 64 rows. It also holds the row 8 below, the next
// column, and the same four in every further 8 columns.
__device__ inline int fragment_row() { return warpgroup_thread() / 32 * 16 + lane() / 4; }
__device__ inline int fragment_column() { return lane() % 4 * 2; }

// Tells the compiler that the whole warp holds `value`, which wgmma's operands and branches need.
__device__ inline int uniform(int value) { return __shfl_sync(~0u, value, 0); }

}  // namespace qgemm
