// Both forms of the block come down to a list of x's rows, sorted by expert. The experts run over
// that list, so the work and the memory follow the rows in use.
#include "cpu/moe.h"

#include "cpu/activation.h"
#include "cpu/groups.h"
#include "cpu/matmul.h"
#include "cpu/moe_steps.h"
#include "cpu/numbers.h"
#include "cpu/parallel.h"
#include "cpu/quantize.h"
#include "cpu/weights.h"
#include "formats/table.h"
#include "projection.h"
#include "sizes.h"

namespace qgemm::cpu {
namespace {

// Expert e has the rows from offsets[e] to offsets[e + 1], and row r is x's row tokens[r].
struct SortedRows {
  std::vector<int32_t> offsets, tokens;
};

// A projection's input: FP8 rows, with the scales that its format takes.
struct Operand {
  Operand(const qgemm_projection& weight, int64_t rows, int64_t k)
      : k(k),
        per_block(traits_of(weight.format).block_scales()),
        blocks(per_block ? ceil_div(k, kScaleGroup) : 1),
        codes(rows * k),
        scales(rows * blocks) {}

  // Quantizes value(0) to value(k - 1).
  template <class Value>
  void set_row(int64_t row, bool power_of_two, const Value& value) {
    std::vector<float> values(k);
    for (int64_t i = 0; i < k; ++i) values[i] = value(i);
    qgemm_quantize_args args = {};
    args.granularity = per_block ? QGEMM_PER_BLOCK : QGEMM_PER_TOKEN;
    args.power_of_two = power_of_two;
    args.experts = args.capacity = 1;
    args.k = args.q_pitch = k;
    args.x = values.data();
    args.x_dtype = QGEMM_FP32;
    args.q = &codes[row * k];
    args.scale = &scales[row * blocks];
    args.scale_block_stride = 1;
    quantize(args);
  }

  const int64_t k;
  const bool per_block;
  const int64_t blocks;
  std::vector<uint8_t> codes;
  std::vector<float> scales;
};

void take_fp8_token(const qgemm_moe_args& args, int64_t token, int64_t row, Operand& operand) {
  const int64_t capacity = args.counts ? args.tokens / args.experts : args.tokens;
  const auto scale = [&](int64_t block) {
    return scale_at(args.x_scale, token / capacity, token % capacity, block);
  };
  const uint8_t* codes = static_cast<const uint8_t*>(args.x) + token * args.x_pitch;
  if (args.x_scale.block_stride != 0 && !operand.per_block) {
    // If the scales that came are powers of two as well, only subnormal codes are rounded.
    return operand.set_row(
        row, true, [&](int64_t i) { return kE4m3Values[codes[i]] * scale(i / kScaleGroup); });
  }
  std::copy_n(codes, operand.k, &operand.codes[row * operand.k]);
  for (int64_t b = 0; b < operand.blocks; ++b) operand.scales[row * operand.blocks + b] = scale(b);
}

Operand gather_tokens(const qgemm_moe_args& args, const SortedRows& sorted) {
  Operand operand(args.gate_up, sorted.tokens.size(), args.hidden);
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
  Operand operand(args.down, rows, inner);
  parallel_for(rows, kCyclesPerActivation * inner, [&](int64_t row) {
    const uint16_t *gate = &gate_up[2 * row * inner], *up = gate + inner;
    operand.set_row(row, false, [&](int64_t i) {
      return activate(args.activation, args.limit, from_bf16(gate[i]), from_bf16(up[i]));
    });
  });
  return operand;
}

std::vector<uint16_t> project(const Operand& operand, const qgemm_projection& weight, int64_t n,
                              const SortedRows& sorted, qgemm_dtype dtype) {
  std::vector<uint16_t> out(sorted.tokens.size() * n);
  qgemm_matmul_args args = {};
  set_weight(args, weight);
  args.grouping = QGEMM_OFFSETS;
  args.groups = sorted.offsets.data();
  args.experts = sorted.offsets.size() - 1;
  args.rows = sorted.tokens.size();
  args.n = n;
  args.k = args.a_pitch = operand.k;
  args.a = operand.codes.data();
  args.a_scale = {operand.scales.data(), 0, operand.blocks, 1};
  args.a_scale_rows = 1;
  args.out = out.data();
  args.out_dtype = dtype;
  matmul(args);
  return out;
}

std::vector<uint16_t> run_experts(const qgemm_moe_args& args, const SortedRows& sorted,
                                  qgemm_dtype dtype) {
  const auto gate_up =
      project(gather_tokens(args, sorted), args.gate_up, 2 * args.inner, sorted, QGEMM_BF16);
  return project(activate_rows(args, gate_up), args.down, args.hidden, sorted, dtype);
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
