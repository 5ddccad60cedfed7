// The compiled kernels, and the run-time choices that fit one of them to a problem.
#pragma once

#include <cuda_runtime.h>

#include <vector>

#include "qgemm.h"

namespace qgemm {

constexpr int kBlock = 128;  // a weight tile's channels, and the K of one pipeline stage
constexpr int kSlab = 64;    // the channels of one wgmma
constexpr int kChunk = 16;   // token rows come in chunks: wgmma widths, copies, stores
constexpr int kConsumers = 2;
constexpr int kMaxDepth = 16;  // of a ring
constexpr int kSlotRows = 64;  // an output slot holds so many rows of one slab
constexpr int kMaxSplits = 8;  // the largest portable cluster

__host__ __device__ constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

// An SM has 228 KB, of which the system takes 1 KB for each CTA.
constexpr int shared_bytes_per_cta(int ctas_per_sm) { return (228 / ctas_per_sm - 1) * 1024; }

struct Plan;

// A format's K block of 128 channels, for the cost model. Times are in nanoseconds.
struct BlockCost {
  float weight_bytes;  // in global memory
  float fixed, row;    // of the SM's throughput: once, and for each token
  float serial;        // while a consumer has no wgmma in flight
};

struct Variant {
  const char* name;
  int channels, max_rows, row_step, max_splits, ctas_per_sm;
  int consumer_channels, consumer_rows;  // the largest share of a tile
  int control_bytes;                     // shared memory before the rings
  int stage_head_bytes;                  // a stage without its tokens
  BlockCost cost;
  void (*launch)(const qgemm_matmul_args&, const Plan&, void* stream);
};

struct Plan {
  const Variant* variant;
  int row_spacing;  // a group has a row tile for every so many tokens
  int tile_rows;    // the most tokens in a tile
  int splits;       // CTAs of a cluster that share a tile's K
  int ctas;         // the grid
  int stages;       // depth of the operand ring
  int stage_bytes;
  int slots;  // depth of each consumer's output ring
  int slot_bytes;
  int shared_bytes;

  int prefetch_blocks;  // K blocks pulled into L2 while the previous kernel runs
  bool stream_weights;  // each is read once, so it may leave L2 first
};

using Variants = std::vector<Variant>;

const Variants& sparse_fp8_variants();
const Variants& fp8_variants();
const Variants& promoted_fp8_variants();
const Variants& block_fp8_variants();
const Variants& w4a8_variants();
const Variants& w4a8_sglang_variants();

// The rows that one expert is expected to have.
float expected_rows(const qgemm_matmul_args& args);

// Fills in the rest of a plan. Its `stages` is 0 if the choice does not fit in shared memory.
Plan make_plan(const qgemm_matmul_args& args, const Variant& variant, int row_spacing, int splits,
               int multiprocessors);

// The plan that the cost model expects to be fastest.
Plan choose_plan(const qgemm_matmul_args& args, const Variants& variants, int multiprocessors);

}  // namespace qgemm
