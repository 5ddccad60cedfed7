// An MoE block on the host: its scratch memory, its two GEMMs, and the choice of what to fuse.
#pragma once

#include <algorithm>

#include "formats/table.h"
#include "gemm/plan/plan.h"
#include "quantize/encoding.h"
#include "workspace.h"

namespace qgemm {

// The C arguments, and what follows from them alone.
struct Moe : qgemm_moe_args {
  bool masked() const { return counts != nullptr; }
  int rows() const { return masked() ? tokens : tokens * top_k; }
  int choices() const { return std::max(total_experts, experts); }  // that the router has
  const FormatTraits& first() const { return traits_of(gate_up.format); }
  const FormatTraits& second() const { return traits_of(down.format); }

  // Whether the first GEMM can read x and x_scale as they are.
  bool x_is_operand() const {
    if (first().weight_only()) return !x_scale.data && is_16_bit_operand(x, x_dtype, hidden);
    return x_scale.data &&
           (x_scale.block_stride == 0 || hidden <= kBlockK || first().block_scales());
  }

  Ids routed_ids() const { return {ids, id_bytes, first_expert, experts}; }
};

// All that the workspace and a plan depend on. It follows no pointer.
void check_sizes(const Moe& moe);

// The parts of the workspace, whatever the plan.
struct Scratch {
  // With a null `base` only `bytes` is of use.
  Scratch(const Moe& moe, void* base);

  int32_t *offsets, *rows, *source_rows;
  OperandRows x, h;
  void* gate_up;       // bf16
  void* y;             // bf16, in the place of x and gate_up
  void* slot_gate_up;  // bf16, for a block that goes by slot
  int64_t bytes;       // enough at any base
};

// What check_sizes leaves, for a block that has any rows.
void check_tensors(const Moe& moe, const Scratch& scratch);

struct MoePlan {
  Gemm gate_up, down;
  Plan gate_up_plan, down_plan;

  bool by_slot() const { return gate_up.fusion == Fusion::kBySlot; }
  bool gather_in_loads() const { return gate_up.source_rows != nullptr; }
  bool gated_epilogue() const { return gate_up.fusion == Fusion::kGated; }
  bool feeds_down() const { return gate_up.out == down.a; }  // with no kernel between the two
};

// Follows no pointer. Throws if `wish` cannot be met.
MoePlan plan_moe(const Moe& moe, const Scratch& scratch, const qgemm_moe_plan& wish,
                 const Gpu& gpu);

// At as much of a GEMM's weights as memory delivers between two launches.
Lookahead look_ahead_at(const Gemm& gemm);

}  // namespace qgemm
