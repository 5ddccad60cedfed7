// An MoE block on the host: its scratch memory, its two GEMMs, and the choice of what to fuse.
#pragma once

#include "formats/table.h"
#include "gemm/plan.h"

namespace qgemm {

constexpr int kMostSlots = 64;  // of a block that goes by slot

// The C arguments, and what follows from them alone.
struct Block : qgemm_moe_args {
  bool masked() const { return counts != nullptr; }
  int rows() const { return masked() ? tokens : tokens * top_k; }
  bool gate_up_by_blocks() const { return traits_of(gate_up.format).block_scales(); }
  bool down_by_blocks() const { return traits_of(down.format).block_scales(); }

  // Whether the first GEMM can read x and x_scale as they are.
  bool x_is_operand() const {
    return x_scale.data && (x_scale.block_stride == 0 || hidden <= kBlockK || gate_up_by_blocks());
  }

  Ids routed_ids() const { return {ids, id_bytes, first_expert, experts}; }
};

// FP8 rows and their scales. Block scales are column-major unless the rows are gathered.
struct Fp8Rows {
  uint8_t* codes;
  int64_t pitch;
  float* scales;
};

// The parts of the workspace, whatever the plan.
struct Scratch {
  // With a null `base` this only counts the bytes.
  Scratch(const Block& block, void* base);

  int32_t *offsets, *rows, *source_rows;
  Fp8Rows x, h;
  void* gate_up;       // bf16
  void* y;             // bf16, in the place of x and gate_up
  void* slot_gate_up;  // bf16, for a block that goes by slot
  int64_t bytes;
};

struct BlockPlan {
  bool by_slot, gather_in_loads, gated_epilogue;
  Gemm gate_up, down;
  Plan gate_up_plan, down_plan;
};

// Follows no pointer. Throws if `wish` cannot be met.
BlockPlan plan_block(const Block& block, const Scratch& scratch, const qgemm_moe_plan& wish,
                     int multiprocessors);

// Of the first `bytes` of a GEMM's weights.
Lookahead look_ahead_at(const Gemm& gemm, int64_t bytes);

}  // namespace qgemm
