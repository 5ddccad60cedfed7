// The block's C interface: check the arguments, plan, and launch the steps.
//
//   by slot   gate_up, down, combine
//   routed    route, encode or sort, gate_up, activation, down, combine
//   masked    encode, gate_up, activation, down
//
// Tokens that the first GEMM takes as they are need no encoding. A gated gate_up leaves only the
// quantizing of its result, or, in block FP8 and before a weight-only format, nothing.
#include "gemm/plan/checks.h"
#include "gemm/plan/current_gpu.h"
#include "moe/block.h"
#include "moe/steps.h"

namespace qgemm {
namespace {

// With more rows, the kernel before a GEMM keeps memory busy by itself.
constexpr int kMostSlotsToLookAhead = 4096, kMostRowsToLookAhead = 512;
constexpr int kLeastDiscardedBytes = 2 << 20;  // fewer cost less to write back than to discard

// The making of what `gemm` reads, for the rows in use.
Operand operand_of(const Gemm& gemm, const void* x, qgemm_dtype dtype) {
  Operand operand = {encoding_for(gemm, x, dtype)};
  operand.counts = gemm.grouping == QGEMM_MASKED ? gemm.groups : gemm.groups + gemm.experts;
  return operand;
}

void launch_route(const Moe& b, const Scratch& scratch, const BlockPlan& plan, void* stream) {
  Routing routing = {
      {b.rows(), b.first_expert, b.experts, b.ids, b.id_bytes, scratch.offsets, scratch.rows},
      true};
  if (plan.gather_in_loads()) routing.source_rows = scratch.source_rows, routing.by_top_k = b.top_k;
  if (b.rows() <= kMostSlotsToLookAhead) routing.lookahead = look_ahead_at(plan.gate_up);
  route(routing, stream);
}

void encode_tokens(const Moe& b, const Scratch& scratch, const BlockPlan& plan, void* stream) {
  Operand operand = operand_of(plan.gate_up, b.x, b.x_dtype);
  operand.x_scale = b.x_scale, operand.x_pitch = b.x_pitch;
  // Codes that had such scales then keep their mantissas.
  operand.power_of_two = b.x_scale.data != nullptr;
  if (b.masked()) return make_operand(operand, stream);
  operand.capacity = b.tokens, operand.counts = nullptr, operand.ready = Ready::kNow;
  plan.gather_in_loads() ? make_operand(operand, stream)
                         : sort_tokens(operand, scratch.rows, b.top_k, stream);
}

void encode_activation(const BlockPlan& plan, void* stream) {
  Operand operand = operand_of(plan.down, plan.gate_up.out, QGEMM_BF16);
  operand.ready = Ready::kCountsNow;
  operand.gated = !plan.gated_epilogue(), operand.activation = plan.down.activation;
  make_operand(operand, stream);
}

void launch_combine(const Moe& b, const Scratch& scratch, const BlockPlan& plan, void* stream) {
  const int32_t* rows = plan.by_slot() ? nullptr : scratch.rows;
  Combination combination = {{b.tokens, b.top_k, b.hidden, scratch.y, rows, b.weights,
                              b.weights_dtype, b.out, b.out_dtype},
                             b.routed_ids()};
  combination.discards = b.hidden % 64 == 0 && 2.0 * b.rows() * b.hidden >= kLeastDiscardedBytes;
  combination.settled = true;
  combine(combination, stream);
}

void run(const Moe& b, const qgemm_moe_plan& wish, void* stream) {
  check_sizes(b);
  if (b.rows() == 0) return;
  const Scratch scratch(b, b.workspace);
  check_tensors(b, scratch);
  BlockPlan plan = plan_block(b, scratch, wish, current_gpu(b.max_sms));
  if (rows_of_expert(plan.down) * b.experts <= kMostRowsToLookAhead)
    plan.gate_up.lookahead = look_ahead_at(plan.down);

  if (!plan.by_slot()) {
    if (!b.masked()) launch_route(b, scratch, plan, stream);
    if (plan.gate_up.a != b.x) encode_tokens(b, scratch, plan, stream);
  }
  plan.gate_up_plan.variant->launch(plan.gate_up, plan.gate_up_plan, stream);
  if (!plan.feeds_down()) encode_activation(plan, stream);
  plan.down_plan.variant->launch(plan.down, plan.down_plan, stream);
  if (!b.masked()) launch_combine(b, scratch, plan, stream);
}

}  // namespace
}  // namespace qgemm

using namespace qgemm;

const char* qgemm_moe_workspace_bytes(const qgemm_moe_args* args, int64_t* bytes) {
  return report([&] {
    const Moe block = {*args};
    check_sizes(block);
    *bytes = Scratch(block, nullptr).bytes;
  });
}

const char* qgemm_moe(const qgemm_moe_args* args, void* stream) {
  return report([&] { run({*args}, {}, stream); });
}

const char* qgemm_moe_planned(const qgemm_moe_args* args, const qgemm_moe_plan* wish,
                              void* stream) {
  return report([&] {
    check_wish(wish->gate_up), check_wish(wish->down);
    run({*args}, *wish, stream);
  });
}

const char* qgemm_moe_complete_plan(const qgemm_moe_args* args, int32_t multiprocessors,
                                    qgemm_moe_plan* wish) {
  return report([&] {
    const Moe block = {*args};
    check_sizes(block);
    check_wish(wish->gate_up), check_wish(wish->down);
    require(block.rows() > 0, "an empty block has no plan");
    require(multiprocessors > 0, "multiprocessors must be positive");
    const BlockPlan plan =
        plan_block(block, Scratch(block, nullptr), *wish, {multiprocessors, block.max_sms});
    const auto choice = [](bool taken) { return taken ? QGEMM_ALWAYS : QGEMM_NEVER; };
    const auto named = [&](const Plan& each) {
      return qgemm_plan{each.variant->name.c_str(), each.row_spacing, each.splits, block.max_sms};
    };
    *wish = {choice(plan.by_slot()), choice(plan.gather_in_loads()), choice(plan.gated_epilogue()),
             named(plan.gate_up_plan), named(plan.down_plan)};
  });
}
