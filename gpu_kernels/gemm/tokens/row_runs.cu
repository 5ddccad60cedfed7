// Turns a per-row expert index into groups of consecutive rows, so that the GEMM takes any index.
#include "gemm/plan/plan.h"
#include "gemm/tokens/row_runs.h"
#include "launch.cuh"

namespace qgemm {
namespace {

constexpr int kWarps = 32;

// Each warp counts the runs that start in its share of the rows, then lists them.
__global__ void __launch_bounds__(kWarps * 32)
    row_runs_kernel(const int32_t* index, int rows, int32_t* runs) {
  __shared__ int counts[kWarps];
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int share = ceil_div(rows, kWarps);
  const int begin = warp * share, end = min(begin + share, rows);
  const auto starts_run = [&](int row) {
    const int at = min(row, rows - 1);
    return (row < end) & ((index[at] != index[max(at - 1, 0)]) | (row == 0));
  };
  wait_for_previous_kernel();
  start_next_kernel();

  int count = 0;
#pragma unroll 8
  for (int row = begin + lane; row < end; row += 32) count += starts_run(row);
  count = __reduce_add_sync(~0u, count);
  if (lane == 0) counts[warp] = count;
  __syncthreads();

  int run = __reduce_add_sync(~0u, lane < warp ? counts[lane] : 0);
  const int last = run + count;
  for (int row = begin + lane; run < last; row += 32) {
    const unsigned starts = __ballot_sync(~0u, starts_run(row));
    if (starts >> lane & 1) runs[1 + run + __popc(starts & ((1u << lane) - 1))] = row;
    run += __popc(starts);
  }
  if (threadIdx.x == blockDim.x - 1) runs[0] = run, runs[1 + run] = rows;
}

}  // namespace

void find_row_runs(const int32_t* index, int rows, int32_t* runs, void* stream) {
  launch(row_runs_kernel, {1, kWarps * 32}, stream, index, rows, runs);
}

}  // namespace qgemm
