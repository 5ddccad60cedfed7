// The weighted sum of each token's rows. A thread owns its outputs, so the order never varies.
#include "launch.cuh"
#include "moe/steps.h"
#include "quantize/vector.cuh"

namespace qgemm {
namespace {

constexpr int kThreads = 128;
constexpr int kRowsInFlight = 8;

__device__ inline int row_of(const Combination& args, int slot) {
  if (args.rows) return __ldcg(args.rows + slot);
  return args.ids.data && args.ids.expert(slot) < 0 ? -1 : slot;
}

// The eight lanes that have read a line of each row drop one row's each from the L2.
// https://docs.nvidia.com/cuda/parallel-thread-execution/#data-movement-and-conversion-instructions-discard
__device__ inline void discard(const Combination& args, const int (&rows)[kRowsInFlight],
                               int column) {
  constexpr int kLine = 128 / sizeof(nv_bfloat16);
  static_assert(kLine / kVectorWidth == kRowsInFlight);
  int row = -1;
#pragma unroll
  for (int j = 0; j < kRowsInFlight; ++j) row = threadIdx.x % kRowsInFlight == j ? rows[j] : row;
  __syncwarp();
  if (row < 0 || column >= args.n) return;
  const auto* line =
      static_cast<const nv_bfloat16*>(args.y) + int64_t{row} * args.n + column / kLine * kLine;
  asm volatile("discard.global.L2 [%0], 128;" ::"l"(line) : "memory");
}

template <class Out, class Weight, bool kAligned>
__global__ void __launch_bounds__(kThreads) combine_rows(const Combination args) {
  if (!args.settled) wait_for_previous_kernel();
  const int token = blockIdx.x, column = (blockIdx.y * kThreads + threadIdx.x) * kVectorWidth;
  const int end = (token + 1) * args.top_k, slots = args.tokens * args.top_k;
  const auto* y = static_cast<const nv_bfloat16*>(args.y);
  const auto* all_weights = static_cast<const Weight*>(args.weights);

  float sums[kVectorWidth] = {};
#pragma unroll 1
  for (int first = token * args.top_k; first < end; first += kRowsInFlight) {
    int rows[kRowsInFlight];
    Weight weights[kRowsInFlight];
    Vector<nv_bfloat16> vectors[kRowsInFlight];
#pragma unroll
    for (int j = 0; j < kRowsInFlight; ++j) {
      const int slot = first + j;
      rows[j] = slot >= end ? -1 : row_of(args, slot);
      weights[j] = slot < end && all_weights ? __ldcg(all_weights + slot) : Weight(1.0f);
    }
    wait_for_previous_kernel();
#pragma unroll
    for (int j = 0; j < kRowsInFlight; ++j) {
      vectors[j] = Vector<nv_bfloat16>::load<kAligned>(y + int64_t{rows[j]} * args.n, column,
                                                       is_row(rows[j], slots) ? args.n : 0);
    }
#pragma unroll
    for (int j = 0; j < kRowsInFlight; ++j) {
      const float weight = is_row(rows[j], slots) ? static_cast<float>(weights[j]) : 0.0f;
#pragma unroll
      for (int i = 0; i < kVectorWidth; ++i) sums[i] = fmaf(weight, vectors[j][i], sums[i]);
    }
    if (args.discards) discard(args, rows, column);
  }

  Vector<Out> result;
#pragma unroll
  for (int i = 0; i < kVectorWidth; ++i) result.set(i, Out(sums[i]));
  result.template store<kAligned>(static_cast<Out*>(args.out) + int64_t{token} * args.n, column,
                                  args.n);
}

}  // namespace

void combine(const Combination& args, void* stream) {
  const dim3 grid(args.tokens, (args.n + kThreads * kVectorWidth - 1) / (kThreads * kVectorWidth));
  with_dtype(args.out_dtype, [&](auto out) {
    with_dtype(args.weights_dtype, [&](auto weight) {
      using Out = decltype(out);
      using Weight = decltype(weight);
      const bool aligned =
          Vector<nv_bfloat16>::aligned(args.y, args.n) && Vector<Out>::aligned(args.out, args.n);
      launch(aligned ? combine_rows<Out, Weight, true> : combine_rows<Out, Weight, false>,
             {grid, dim3(kThreads)}, stream, args);
    });
  });
}

}  // namespace qgemm
