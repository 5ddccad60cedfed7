// A GEMM as the kernels see it: the C arguments, and whatever a layer or an MoE block fuses into
// it. A plain GEMM leaves the rest zero.
#pragma once

#include "gemm/epilogue/activation.cuh"
#include "gemm/kernel/lookahead.h"
#include "gemm/tokens/slots.cuh"

namespace qgemm {

// Each has kernels of its own.
enum class Fusion {
  kNone,
  // The weight is gate and up, and `out` is their activation, of n / 2 columns: see gated.cuh.
  kGated,
  // Every row is a slot with an expert of its own, and `a` is yet to be prepared: see resident.cuh.
  kBySlot,
};

constexpr int kMostSlots = 256;  // a warp holds all their ids, and the GPU a CTA for each
constexpr int kMaxSlotK = 8192;  // the longest row that a CTA can quantize for itself

struct Gemm : qgemm_matmul_args {
  bool in_moe;
  bool followed;      // by another kernel of the same call
  bool block_scaled;  // `a` has a scale for each 1 x 128, though the format does not ask for that
  // `a` is yet to be quantized from aligned rows of a_dtype, which a kernel may read instead.
  bool quantized_first;
  Fusion fusion;
  Activation activation;
  int total_experts;  // among which the rows are dealt, if other GPUs hold some

  // Row r is row source_rows[r] of `a` and `a_scale`; or its own, if this is null.
  const int32_t* source_rows;

  // The groups and the weights were final before the previous kernel began, so the weights can be
  // loaded while it runs.
  bool settled;
  Lookahead lookahead;  // at the next GEMM

  float* out_scales;  // kGated: [n / 256, rows], for an `out` of FP8

  // kBySlot: a slot reads row slot / top_k of `a`, which is of a_dtype in any format, or with a
  // top_k of 0 activates its own row.
  Ids ids;
  int top_k;
};

}  // namespace qgemm
