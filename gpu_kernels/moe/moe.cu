// The block's C interface: check the arguments, plan, and launch the steps.
//
//   by slot   gate_up, down, combine
//   routed    route, encode or sort, gate_up, activation, down, combine
//   masked    encode, gate_up, activation, down
//
// Tokens that the first GEMM takes as they are need no encoding. A gated gate_up leaves only the
// quantizing of its result, or, if it stores FP8 or down is weight-only, nothing.
#include "gemm/plan/checks.h"
#include "gemm/plan/current_gpu.h"
#include "moe/moe.h"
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

void launch_route(const Moe& moe, const Scratch& scratch, const MoePlan& plan, void* stream) {
  Routing routing = {{moe.rows(), moe.first_expert, moe.experts, moe.ids, moe.id_bytes,
                      scratch.offsets, scratch.rows},
                     true};
  if (plan.gather_in_loads())
    routing.source_rows = scratch.source_rows, routing.by_top_k = moe.top_k;
  if (moe.rows() <= kMostSlotsToLookAhead) routing.lookahead = look_ahead_at(plan.gate_up);
  route(routing, stream);
}

void encode_tokens(const Moe& moe, const Scratch& scratch, const MoePlan& plan, void* stream) {
  Operand operand = operand_of(plan.gate_up, moe.x, moe.x_dtype);
  operand.x_scale = moe.x_scale, operand.x_pitch = moe.x_pitch;
  // Codes that had such scales then keep their mantissas.
  operand.power_of_two = moe.x_scale.data != nullptr;
  if (moe.masked()) return make_operand(operand, stream);
  operand.capacity = moe.tokens, operand.counts = nullptr, operand.ready = Ready::kNow;
  plan.gather_in_loads() ? make_operand(operand, stream)
                         : sort_tokens(operand, scratch.rows, moe.top_k, stream);
}

void encode_activation(const MoePlan& plan, void* stream) {
  Operand operand = operand_of(plan.down, plan.gate_up.out, QGEMM_BF16);
  operand.ready = Ready::kCountsNow;
  operand.gated = !plan.gated_epilogue(), operand.activation = plan.down.activation;
  make_operand(operand, stream);
}

void launch_combine(const Moe& moe, const Scratch& scratch, const MoePlan& plan, void* stream) {
  const int32_t* rows = plan.by_slot() ? nullptr : scratch.rows;
  Combination combination = {{moe.tokens, moe.top_k, moe.hidden, scratch.y, rows, moe.weights,
                              moe.weights_dtype, moe.out, moe.out_dtype},
                             moe.routed_ids()};
  combination.discards =
      moe.hidden % 64 == 0 && 2.0 * moe.rows() * moe.hidden >= kLeastDiscardedBytes;
  combination.settled = true;
  combine(combination, stream);
}

void run(const Moe& moe, const qgemm_moe_plan& wish, void* stream) {
  check_sizes(moe);
  if (moe.rows() == 0) return;
  const Scratch scratch(moe, moe.workspace);
  check_tensors(moe, scratch);
  MoePlan plan = plan_moe(moe, scratch, wish, current_gpu(moe.max_sms));
  if (held_rows(plan.down) <= kMostRowsToLookAhead)
    plan.gate_up.lookahead = look_ahead_at(plan.down);

  if (!plan.by_slot()) {
    if (!moe.masked()) launch_route(moe, scratch, plan, stream);
    if (plan.gate_up.a != moe.x) encode_tokens(moe, scratch, plan, stream);
  }
  plan.gate_up_plan.variant->launch(plan.gate_up, plan.gate_up_plan, stream);
  if (!plan.feeds_down()) encode_activation(plan, stream);
  plan.down_plan.variant->launch(plan.down, plan.down_plan, stream);
  if (!moe.masked()) launch_combine(moe, scratch, plan, stream);
}

}  // namespace
}  // namespace qgemm

using namespace qgemm;

const char* qgemm_moe_workspace_bytes(const qgemm_moe_args* args, int64_t* bytes) {
  return report([&] {
    const Moe moe = {*args};
    check_sizes(moe);
    *bytes = Scratch(moe, nullptr).bytes;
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
    const Moe moe = {*args};
    check_sizes(moe);
    check_wish(wish->gate_up), check_wish(wish->down);
    require(moe.rows() > 0, "an empty block has no plan");
    require(multiprocessors > 0, "multiprocessors must be positive");
    const MoePlan plan =
        plan_moe(moe, Scratch(moe, nullptr), *wish, {multiprocessors, moe.max_sms});
    const auto choice = [](bool taken) { return taken ? QGEMM_ALWAYS : QGEMM_NEVER; };
    const auto named = [&](const Plan& each) {
      return qgemm_plan{each.variant->name.c_str(), each.row_spacing, each.splits, moe.max_sms};
    };
    *wish = {choice(plan.by_slot()), choice(plan.gather_in_loads()), choice(plan.gated_epilogue()),
             named(plan.gate_up_plan), named(plan.down_plan)};
  });
}
