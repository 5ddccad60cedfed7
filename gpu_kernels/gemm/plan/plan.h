// The compiled kernels, and the run-time choices that fit one of them to a problem.
#pragma once

#include <cuda_runtime.h>

#include <optional>
#include <string>
#include <vector>

#include "gemm/plan/problem.h"
#include "qgemm_tuning.h"

namespace qgemm {

constexpr int kBlockN = 128;     // the channels of a weight block
constexpr int kBlockK = 128;     // the K of a weight block, and of a pipeline stage
constexpr int kLineBytes = 128;  // of the swizzle; a token's K block is one line, or two of 16 bits
constexpr int kSlab = 64;        // the M of one wgmma
constexpr int kChunkRows = 16;   // tokens come in chunks: wgmma widths, loads, stores
constexpr int kChannelStep = 16;  // of a tile's width, where that may vary
constexpr int kStoreRows = 64;    // a store buffer holds so many tokens of one slab of channels
constexpr int kConsumers = 2;
constexpr int kMaxDepth = 16;  // of a ring

constexpr int kMostWarps = 16;  // of a CTA of the kernel for few rows

constexpr int kMostStreamedRows = 96;    // a larger group may need its weights for a second tile
constexpr int kPrefetchBytes = 6 << 20;  // what memory delivers in the gap between two launches

__host__ __device__ constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

// An SM has 228 KB, of which the system takes 1 KB for each CTA.
constexpr int shared_bytes_per_cta(int ctas_per_sm) { return (228 / ctas_per_sm - 1) * 1024; }

struct Plan;

// The kernel of few_rows/ has no rings, and splits K among a CTA's warps.
struct FewRowsShape {
  int stages;          // K blocks that a warp has on their way
  int warp_bytes;      // of shared memory
  int resident_warps;  // that an SM has registers for
};

// A compiled kernel: one format at one tile shape.
struct Variant {
  std::string name;
  Fusion fusion;
  int channels, max_rows, row_step, max_splits, ctas_per_sm;
  bool takes_turns, stores_fp8;
  Activations activations;
  int control_bytes;                     // shared memory before the rings
  int stage_head_bytes;                  // a stage without its tokens
  int token_lines;                       // of each token in a stage
  int weight_bytes;                      // a weight block in global memory
  std::optional<FewRowsShape> few_rows;  // if it is such a kernel
  qgemm_variant_cost cost;
  bool (*serves)(const Problem&);
  void (*launch)(const Gemm&, const Plan&, void* stream);
};

using Variants = std::vector<Variant>;

inline Variants operator+(Variants first, const Variants& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

// Each folder of formats/ defines this for its format.
template <qgemm_format>
const Variants& compiled_variants();

struct Plan {
  const Variant* variant;
  int row_spacing;  // a group has a row tile for every so many tokens
  int tile_rows;    // the most tokens in a tile
  int splits;       // CTAs of a cluster, or warps for few rows, that share a tile's K
  int ctas;         // the grid
  int stages;       // depth of the operand ring
  int stage_bytes;
  int store_buffers;  // depth of each consumer's store ring
  int store_bytes;
  int shared_bytes;

  int prefetch_blocks;  // K blocks pulled into L2 while the previous kernel runs
  bool stream_weights;  // each is read once, so it may leave L2 first
  bool narrow_fetch;    // see tensor_map.h
  bool starts_next;     // the next kernel may start, on any SM, before this one ends
};

// The shared memory, after the rings, in which a gathering loader lists its tile's rows.
constexpr int kSourceListBytes = 1024;

// Fills in the rest of a plan. Its `stages` is 0 if the choice does not fit.
Plan make_plan(const Problem& problem, const Variant& variant, int row_spacing, int splits);

}  // namespace qgemm
