// A GEMM as the planner and the kernels see it: the C arguments, and whatever an MoE block fuses
// into it. A plain GEMM leaves the rest zero.
#pragma once

#include "moe/activation.cuh"
#include "moe/lookahead.cuh"
#include "moe/slots.cuh"

namespace qgemm {

extern "C" double qgemm_knobs[16];

// Each has kernels of its own.
enum class Fusion {
  kNone,
  // The weight is gate and up, and `out` is their activation, of n / 2 columns: see gated.cuh.
  kGated,
  // Every row is a slot, with an expert of its own, and `a` is not yet FP8: see by_slot.cuh.
  kBySlot,
};

// The longest row that a CTA can quantize for itself.
constexpr int kMaxSlotK = 8192;

struct Gemm : qgemm_matmul_args {
  Fusion fusion;
  Activation activation;

  // Row r is row source_rows[r] of `a` and `a_scale`; or its own, if this is null.
  const int32_t* source_rows;

  // The groups and the weights were final before the previous kernel began, so the weights can be
  // loaded while it runs.
  bool settled;
  Lookahead lookahead;  // at the next GEMM

  float* out_scales;  // kGated block FP8: [n / 256, rows], for an `out` of FP8

  // kBySlot. A slot reads row slot / top_k of `a`; or, if top_k is 0, the activation of its own
  // row.
  Ids ids;
  int top_k;
  qgemm_dtype a_dtype;
};

}  // namespace qgemm
