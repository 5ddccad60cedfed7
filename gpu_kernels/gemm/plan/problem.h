// All that a plan depends on. The planner sees nothing else of a GEMM, so a problem is also the key
// under which its plan is remembered.
#pragma once

#include <algorithm>
#include <cstring>
#include <type_traits>

#include "formats/table.h"
#include "gemm/gemm.h"

namespace qgemm {

constexpr int kMaxSplits = 8;  // the largest portable cluster

// The part of a GPU that a GEMM may use.
struct Gpu {
  int multiprocessors;
  int max_sms = 0;  // 0 is all of them
  int max_cluster = kMaxSplits;

  bool leaves_others() const { return max_sms > 0 && max_sms < multiprocessors; }
  int sms() const { return leaves_others() ? max_sms : multiprocessors; }
};

struct Problem {
  qgemm_format format;
  qgemm_grouping grouping;
  Fusion fusion;
  Activations activations;
  qgemm_dtype a_dtype;  // if a kernel may multiply rows of 16 bits
  int experts, rows, n, k;
  int expected_rows, total_experts;
  Gpu gpu;

  bool quantized_first;
  bool fast_sum, batch_invariant;
  bool gathers, stores_fp8;
  bool in_moe, settled, followed;

  Problem(const Gemm& gemm, const Gpu& gpu)
      : format(gemm.format),
        grouping(gemm.grouping),
        fusion(gemm.fusion),
        activations(gemm.block_scaled ? Activations::kFp8ByBlock : traits_of(format).activations),
        a_dtype(gemm.a_dtype),
        experts(gemm.experts),
        rows(gemm.rows),
        n(gemm.n),
        k(gemm.k),
        expected_rows(gemm.expected_rows),
        total_experts(gemm.total_experts),
        gpu(gpu),
        quantized_first(gemm.quantized_first),
        fast_sum(gemm.fast_sum && !gemm.batch_invariant),
        batch_invariant(gemm.batch_invariant),
        gathers(gemm.source_rows),
        stores_fp8(gemm.out_scales),
        in_moe(gemm.in_moe),
        settled(gemm.settled),
        followed(gemm.followed) {}

  // What one row moves to and from memory.
  double bytes_of_row() const {
    // A gathered row is shared by several experts, so it mostly comes from the L2.
    const double in = k * traits_of(format).activation_bytes() / (gathers ? 4.0 : 1);
    return in + (fusion != Fusion::kGated ? 2.0 * n : n / 2 * (stores_fp8 ? 1 : 2));
  }

  bool block_scales() const { return activations == Activations::kFp8ByBlock; }

  bool has_rows_of(qgemm_dtype dtype) const {
    return (activations == Activations::k16Bit || quantized_first) && a_dtype == dtype;
  }

  bool operator<(const Problem& other) const { return std::memcmp(this, &other, sizeof other) < 0; }
};

static_assert(std::has_unique_object_representations_v<Problem>, "padding would be compared too");

// The rows of a GEMM or a Problem that are expected to go to the experts held here.
template <class Sizes>
double held_rows(const Sizes& sizes) {
  const double experts = sizes.experts;
  const double share = sizes.rows * experts / std::max(sizes.experts, sizes.total_experts);
  return sizes.expected_rows > 0 ? std::min(sizes.expected_rows * experts, share) : share;
}

template <class Sizes>
float rows_of_expert(const Sizes& sizes) {
  return held_rows(sizes) / sizes.experts;
}

}  // namespace qgemm
