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
constexpr int kMaxStages = 16;
constexpr int kMaxSplits = 8;       // the largest portable cluster
constexpr int kControlBytes = 512;  // barriers and work items, after the buffers
constexpr int kSlabChunkBytes = kChunk * kSlab * 2;

__host__ __device__ constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

// An SM has 228 KB, of which the system takes 1 KB for each CTA.
constexpr int shared_bytes_per_cta(int ctas_per_sm) { return (228 / ctas_per_sm - 1) * 1024; }

struct Plan;

// What a format's K-block step costs, for the cost model.
struct StepCost {
  float weight_bytes;   // of a tile, in global memory
  float tensor_cycles;  // for a slab and a token
  float serial_cycles;  // for a slab, while its warpgroup has no wgmma in flight
};

struct Variant {
  const char* name;
  int channels, max_rows, ctas_per_sm;
  int stage_head_bytes;  // a stage without its tokens
  StepCost cost;
  void (*launch)(const qgemm_matmul_args&, const Plan&, void* stream);
};

struct Plan {
  const Variant* variant;
  int tile_rows;  // the most tokens in a tile
  int splits;     // CTAs of a cluster that share a tile's K
  int ctas;       // the grid
  int stages;     // depth of the operand ring
  int stage_bytes;
  int store_slots;  // depth of each consumer's output ring
  int shared_bytes;
  int band;             // token tiles that sweep the weights together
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
int typical_rows(const qgemm_matmul_args& args);

// Fills in the rest of a plan. Its `stages` is 0 if the choice does not fit in shared memory.
Plan make_plan(const qgemm_matmul_args& args, const Variant& variant, int tile_rows, int splits,
               int ctas_per_sm, int multiprocessors);

// The plan that the cost model expects to be fastest.
Plan choose_plan(const qgemm_matmul_args& args, const Variants& variants, int multiprocessors);

}  // namespace qgemm
