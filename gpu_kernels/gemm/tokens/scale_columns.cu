// A GEMM's loader touches a cache line for every token and K block of row-major scales, which costs
// it 3 to 13% when the tensor core is the bound.
#include "formats/table.h"
#include "gemm/kernel/copy.cuh"
#include "gemm/tokens/scale_columns.h"
#include "launch.cuh"

namespace qgemm {
namespace {

constexpr double kLeastProducts = 3e10;  // about 50 us, of which the launch is 4%
constexpr int kLeastRows = 192;          // of an expert; with fewer, memory is the bound
constexpr int kRowsOfCta = 128;

// A thread reads one sector of a row.
__global__ void __launch_bounds__(kRowsOfCta)
    scale_columns_kernel(qgemm_scales scales, int rows, int blocks, float* columns) {
  const int64_t row = blockIdx.x * kRowsOfCta + threadIdx.x;
  const int first = blockIdx.y * kWordsPerSector;
  start_next_kernel();
  wait_for_previous_kernel();
  if (row >= rows) return;
  const float* from = static_cast<const float*>(scales.data) + row * scales.row_stride;
  float held[kWordsPerSector];
#pragma unroll
  for (int i = 0; i < kWordsPerSector; ++i)
    held[i] = from[min(first + i, blocks - 1) * scales.block_stride];
#pragma unroll
  for (int i = 0; i < kWordsPerSector; ++i) {
    if (first + i < blocks) columns[int64_t{first + i} * rows + row] = held[i];
  }
}

}  // namespace

int64_t scale_column_bytes(const qgemm_matmul_args& args) {
  // Of masked rows, the host does not know how many are in use.
  const bool row_major = traits_of(args.format).block_scales() && args.grouping != QGEMM_MASKED &&
                         args.a_scale_rows != kBlockK && args.a_scale.row_stride > 1;
  const float rows = rows_of_expert(Gemm{args});
  if (!row_major || rows < kLeastRows || rows * args.experts * args.n * args.k < kLeastProducts)
    return 0;
  return int64_t{args.rows} * ceil_div(args.k, kBlockK) * sizeof(float);
}

qgemm_scales make_scale_columns(const qgemm_matmul_args& args, float* columns, void* stream) {
  const int blocks = ceil_div(args.k, kBlockK);
  const dim3 grid(ceil_div(args.rows, kRowsOfCta), ceil_div(blocks, kWordsPerSector));
  launch(scale_columns_kernel, {grid, kRowsOfCta}, stream, args.a_scale, args.rows, blocks,
         columns);
  return {columns, 0, 1, args.rows};
}

}  // namespace qgemm
