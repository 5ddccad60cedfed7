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
    return launch(encode_rows_kernel<ToFp8<QGEMM_STATIC_TENSOR>, Row, SameRow>, shape, stream,
                  Encoding{args}, SameRow{}, 0);
  }
  require(args.workspace, "QGEMM_PER_TENSOR needs a workspace");
  constexpr int kBlocksPerMultiprocessor = 4;
  const int partials = std::min({int(shape.grid.x), int{QGEMM_QUANTIZE_WORKSPACE},
                                 kBlocksPerMultiprocessor * multiprocessor_count()});
  launch(find_amax<Row>, {dim3(partials), shape.block}, stream, args);
  launch(encode_rows_kernel<ToFp8<QGEMM_PER_TENSOR>, Row, SameRow>, shape, stream, Encoding{args},
         SameRow{}, partials);
}

template <class Row, class Target>
void launch_rows(Target, const Encoding& args, void* stream) {
  constexpr auto kernel = encode_rows_kernel<Target, Row, SameRow>;
  leave_shared_memory<kernel>();
  launch(kernel, rows_shape<Row>(args), stream, args, SameRow{}, 0);
}

template <class Row>
struct HalfHeld : Row {
  using Row::Row;
  static constexpr int kHeld = (Row::kHeld + 1) / 2;
};

// Each block's scale costs a thread a division, so an input that leaves memory idle gets twice the
// threads.
template <class Row>
void launch_rows(ToFp8<QGEMM_PER_BLOCK> target, const Encoding& args, void* stream) {
  using Target = decltype(target);
  constexpr int64_t kMostSpreadValues = 8 << 20;
  const int rows = args.experts * args.capacity;
  if (int64_t{rows} * args.k > kMostSpreadValues) {
    return launch(encode_rows_kernel<Target, Row, SameRow>, rows_shape<Row>(args), stream, args,
                  SameRow{}, 0);
  }
  launch(encode_rows_kernel<Target, HalfHeld<Row>, SameRow>,
         team_shape(rows, args.q_pitch, HalfHeld<Row>::kHeld, 2 * kUsualBlock), stream, args,
         SameRow{}, 0);
}

void check_sizes(const qgemm_quantize_args& args) {
  require(args.experts >= 0 && args.capacity >= 0 &&
              int64_t{args.experts} * args.capacity <= QGEMM_MAX_ROWS,
          "experts * capacity must be from 0 to QGEMM_MAX_ROWS");
  require(0 <= args.k && args.k <= args.q_pitch && args.q_pitch <= QGEMM_MAX_CHANNELS,
          "k and q_pitch must satisfy 0 <= k <= q_pitch <= QGEMM_MAX_CHANNELS");
}

void quantize(const qgemm_quantize_args& args, void* stream) {
  check_sizes(args);
  require(args.granularity >= QGEMM_STATIC_TENSOR && args.granularity <= QGEMM_PER_BLOCK,
          "granularity must be a qgemm_granularity");
  require_hopper();
  if (args.granularity == QGEMM_PER_TOKEN || args.granularity == QGEMM_PER_BLOCK)
    return encode_rows(by_rows(args), stream);
  with_dtype(args.x_dtype, [&](auto element) {
    with_alignment<StoredRow, decltype(element)>(
        args, [&](auto tag) { quantize_tensor<typename decltype(tag)::type>(args, stream); });
  });
}

}  // namespace

void encode_rows(const Encoding& encoding, void* stream) {
  with_stored_rows(encoding, [&](auto target, auto row) {
    launch_rows<typename decltype(row)::type>(target, encoding, stream);
  });
}

}  // namespace qgemm

const char* qgemm_quantize(const qgemm_quantize_args* args, void* stream) {
  return qgemm::report([&] { qgemm::quantize(*args, stream); });
}
