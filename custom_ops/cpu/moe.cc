// Both forms of the block come down to a list of x's rows, sorted by expert. The experts run over
// that list, so the work and the memory follow the rows in use.
#include "cpu/moe.h"

#include "cpu/activation.h"
#include "cpu/groups.h"
#include "cpu/matmul.h"
#include "cpu/moe_steps.h"
#include "cpu/numbers.h"
#include "cpu/operand.h"
#include "cpu/parallel.h"
#include "cpu/weights.h"
#include "formats/table.h"
#include "sizes.h"

namespace qgemm::cpu {
namespace {

// Expert e has the rows from offsets[e] to offsets[e + 1], and row r is x's row tokens[r].
struct SortedRows {
  std::vector<int32_t> offsets, tokens;
};

void take_fp8_token(const qgemm_moe_args& args, int64_t token, int64_t row, Operand& operand) {
  const int64_t capacity = args.counts ? args.tokens / args.experts : args.tokens;
  const auto scale = [&](int64_t block) {
    return scale_at(args.x_scale, token / capacity, token % capacity, block);
  };
  const uint8_t* codes = static_cast<const uint8_t*>(args.x) + token * args.x_pitch;
  if (args.x_scale.block_stride == 0 || operand.format.block_scales())
    return operand.set_codes(row, codes, scale);
  // If the scales that came are powers of two as well, only subnormal codes can be rounded.
  operand.set_row(row, true,
                  [&](int64_t i) { return kE4m3Values[codes[i]] * scale(i / kScaleGroup); });
}

Operand gather_tokens(const qgemm_moe_args& args, const SortedRows& sorted) {
  Operand operand(args.gate_up, sorted.tokens.size(), args.hidden,
                  args.x_scale.data ? QGEMM_BF16 : args.x_dtype);
  parallel_for(sorted.tokens.size(), 4 * args.hidden, [&](int64_t row) {
    const int64_t token = sorted.tokens[row];
    if (args.x_scale.data) return take_fp8_token(args, token, row, operand);
    operand.set_row(row, false, [&](int64_t i) {
      return load_float(args.x, args.x_dtype, token * args.hidden + i);
    });
  });
  return operand;
}

Operand activate_rows(const qgemm_moe_args& args, const std::vector<uint16_t>& gate_up) {
  const int64_t inner = args.inner, rows = gate_up.size() / (2 * inner);
  Operand operand(args.down, rows, inner, QGEMM_BF16);
  parallel_for(rows, kCyclesPerActivation * inner, [&](int64_t row) {
    const uint16_t *gate = &gate_up[2 * row * inner], *up = gate + inner;
    operand.set_row(row, false, [&](int64_t i) {
      return activate(args.activation, args.limit, from_bf16(gate[i]), from_bf16(up[i]));
    });
  });
  return operand;
}

std::vector<uint16_t> project(const Operand& operand, int64_t n, const SortedRows& sorted,
                              qgemm_dtype dtype) {
  std::vector<uint16_t> out(sorted.tokens.size() * n);
  qgemm_matmul_args args = operand.gemm();
  args.grouping = QGEMM_OFFSETS;
  args.groups = sorted.offsets.data();
  args.experts = sorted.offsets.size() - 1;
  args.n = n;
  args.out = out.data();
  args.out_dtype = dtype;
  matmul(args);
  return out;
}

std::vector<uint16_t> run_experts(const qgemm_moe_args& args, const SortedRows& sorted,
                                  qgemm_dtype dtype) {
  const auto gate_up = project(gather_tokens(args, sorted), 2 * args.inner, sorted, QGEMM_BF16);
  return project(activate_rows(args, gate_up), args.hidden, sorted, dtype);
}

void routed(const qgemm_moe_args& args) {
  const int32_t slots = args.tokens * args.top_k;
  SortedRows sorted = {std::vector<int32_t>(args.experts + 1), {}};
  std::vector<int32_t> row_of_slot(slots);
  route({slots, args.first_expert, args.experts, args.ids, args.id_bytes, sorted.offsets.data(),
         row_of_slot.data()});
  sorted.tokens.resize(sorted.offsets.back());
  for (int32_t slot = 0; slot < slots; ++slot) {
    if (row_of_slot[slot] >= 0) sorted.tokens[row_of_slot[slot]] = slot / args.top_k;
  }
  const auto rows = run_experts(args, sorted, QGEMM_BF16);
  combine({args.tokens, args.top_k, args.hidden, rows.data(), row_of_slot.data(), args.weights,
           args.weights_dtype, args.out, args.out_dtype});
}

void masked(const qgemm_moe_args& args) {
  SortedRows sorted = {{0}, {}};
  for (const Group& group : masked_groups(args.counts, args.experts, args.tokens / args.experts)) {
    for (int64_t r = 0; r < group.rows; ++r) sorted.tokens.push_back(group.first_row + r);
    sorted.offsets.push_back(sorted.tokens.size());
  }
  const auto rows = run_experts(args, sorted, args.out_dtype);
  for (size_t row = 0; row < sorted.tokens.size(); ++row) {
    std::copy_n(&rows[row * args.hidden], args.hidden,
                static_cast<uint16_t*>(args.out) + int64_t{sorted.tokens[row]} * args.hidden);
  }
}

}  // namespace

void moe(const qgemm_moe_args& args) { args.counts ? masked(args) : routed(args); }

}  // namespace qgemm::cpu
