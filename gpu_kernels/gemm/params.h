// What a GEMM kernel is given, and the work items that it passes between its warps.
#pragma once

#include <cuda.h>

#include "gemm/plan.h"

namespace qgemm {

constexpr int kTokenMaps = 4;  // boxes of 16, 32, 64 and 128 rows add up to any tile

struct Params {
  CUtensorMap weights, weight_scales, tokens[kTokenMaps], out;
  qgemm_matmul_args args;
  Plan plan;
  int n_tiles, k_blocks;
  int capacity;      // rows set aside for each expert; 0 unless masked
  bool out_aligned;  // every row of the output starts on 16 bytes

  // The scale of activation row `row`, for K block 0.
  __device__ const float* a_scale(int expert, int row) const {
    const int own_row = row - expert * capacity;
    return static_cast<const float*>(args.a_scale.data) + expert * args.a_scale.expert_stride +
           (args.a_scale_rows == kBlock ? own_row / kBlock : own_row) * args.a_scale.row_stride;
  }

  // The scale of a channel, or of a block of channels, for K block 0.
  __device__ const float* w_scale(int expert, int row) const {
    return static_cast<const float*>(args.w_scale.data) + expert * args.w_scale.expert_stride +
           row * args.w_scale.row_stride;
  }
};

// One output tile. No rows means that there is no more work.
struct alignas(16) Work {
  int expert, first_row, rows, first_channel;
};

// 128 channels by 128 of K.
struct WeightTile {
  int expert, tile, block;

  // Its position in the tiled layouts, [E, T(N), T(K)].
  __device__ int64_t index(const Params& p) const {
    return static_cast<int64_t>(expert * p.n_tiles + tile) * p.k_blocks + block;
  }
};

// A consumer warpgroup's view of one pipeline stage.
struct Operands {
  const uint8_t* weights;  // its weight tile
  const uint8_t* tokens;
  const float* scales;  // what the format's stage_scales wrote
  int tile;             // of the stage's tiles
  int first_slab;       // of the tile's two
  int block;
};

// Where a thread's accumulators lie in a slab: element 4 j + 2 h + c is channel
// fragment_channel() + 8 h of token 8 j + fragment_token() + c.
__device__ inline int lane() { return threadIdx.x % 32; }
__device__ inline int warpgroup_thread() { return threadIdx.x % 128; }
__device__ inline int fragment_channel() { return warpgroup_thread() / 32 * 16 + lane() / 4; }
__device__ inline int fragment_token() { return lane() % 4 * 2; }

// Tells the compiler that the whole warp holds `value`, which wgmma's operands and branches need.
__device__ inline int uniform(int value) { return __shfl_sync(~0u, value, 0); }

}  // namespace qgemm
