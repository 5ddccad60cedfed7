// The quantizers' entry point, and the first pass that a dynamic scale for the whole tensor needs.
#include "quantize/rows.cuh"

namespace qgemm {
namespace {

// Each block leaves one maximum in the workspace, which therefore needs no clearing.
template <class Row>
__global__ void __launch_bounds__(kMaxTeam) find_amax(const qgemm_quantize_args args) {
  wait_for_previous_kernel();
  start_next_kernel();
  Magnitude amax = 0;
  for (int row = blockIdx.x * blockDim.y + threadIdx.y; row < args.experts * args.capacity;
       row += gridDim.x * blockDim.y) {
    amax = max(amax, amax_from(Row(args, row, row_in_use(args, row)), 0));
  }
  amax = block_max(amax);
  if (thread_in_block() == 0) args.workspace[blockIdx.x] = __uint_as_float(amax);
}

template <class Row>
void quantize_tensor(const qgemm_quantize_args& args, void* stream) {
  const LaunchShape shape = rows_shape<Row>(args);
  if (args.granularity == QGEMM_STATIC_TENSOR) {
    return launch(quantize_rows<QGEMM_STATIC_TENSOR, Row, SameRow>, shape, stream, args, SameRow{},
                  0);
  }
  require(args.workspace, "QGEMM_PER_TENSOR needs a workspace");
  constexpr int kBlocksPerMultiprocessor = 4;
  const int partials = std::min({int(shape.grid.x), int{QGEMM_QUANTIZE_WORKSPACE},
                                 kBlocksPerMultiprocessor * multiprocessor_count()});
  launch(find_amax<Row>, {dim3(partials), shape.block}, stream, args);
  launch(quantize_rows<QGEMM_PER_TENSOR, Row, SameRow>, shape, stream, args, SameRow{}, partials);
}

void quantize(const qgemm_quantize_args& args, void* stream) {
  check_sizes(args);
  require_hopper();
  with_dtype(args.x_dtype, [&](auto element) {
    using T = decltype(element);
    if (args.granularity == QGEMM_STATIC_TENSOR || args.granularity == QGEMM_PER_TENSOR) {
      with_alignment<StoredRow, T>(
          args, [&](auto tag) { quantize_tensor<typename decltype(tag)::type>(args, stream); });
    } else {
      quantize_each_row<StoredRow, T>(args, SameRow{}, stream);
    }
  });
}

}  // namespace
}  // namespace qgemm

const char* qgemm_quantize(const qgemm_quantize_args* args, void* stream) {
  return qgemm::report([&] { qgemm::quantize(*args, stream); });
}
