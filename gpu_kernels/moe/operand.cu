// Makes the rows that a GEMM of the block will multiply: of tokens as they are, of tokens that came
// in FP8, or of the activation, which is rounded only once.
#include "moe/steps.h"
#include "quantize/rows.cuh"

namespace qgemm {
namespace {

template <class T, bool kAlignedRows>
struct ActivatedRow {
  using Value = float;
  static constexpr bool kAligned = kAlignedRows;
  static constexpr int kHeld = kAligned ? 2 : 1;  // two loads each

  struct Halves {
    Vector<T> gate, up;
    const Activation* activation;

    __device__ operator Vector<float>() const { return activation->apply(gate, up); }
  };

  const T* gate;
  unsigned length;
  const Activation& activation;

  __device__ ActivatedRow(const Operand& args, int row, bool in_use)
      : gate(static_cast<const T*>(args.x) + int64_t{row} * 2 * args.k),
        length(in_use ? args.k : 0),
        activation(args.activation) {}

  __device__ Halves load(unsigned column) const {
    return {Vector<T>::template load<kAligned>(gate, column, length),
            Vector<T>::template load<kAligned>(gate + length, column, length), &activation};
  }
};

template <class, bool kAlignedRows>
struct DequantizedRow {
  using Value = float;
  static constexpr bool kAligned = kAlignedRows;
  static constexpr int kHeld = kAligned ? 4 : 1;

  struct Scaled {
    Vector<__nv_fp8_e4m3> codes;
    float scale;

    __device__ operator Vector<float>() const {
      Vector<float> values;
#pragma unroll
      for (int i = 0; i < kVectorWidth; ++i) values.set(i, codes[i] * scale);
      return values;
    }
  };

  const __nv_fp8_e4m3* codes;
  const float* scales;
  int64_t block_stride;
  unsigned length;

  __device__ DequantizedRow(const Operand& args, int row, bool in_use)
      : codes(static_cast<const __nv_fp8_e4m3*>(args.x) + row * args.x_pitch),
        scales(static_cast<const float*>(args.x_scale.data) +
               row / args.capacity * args.x_scale.expert_stride +
               row % args.capacity * args.x_scale.row_stride),
        block_stride(args.x_scale.block_stride),
        length(in_use ? args.k : 0) {}

  __device__ Scaled load(unsigned column) const {
    return {Vector<__nv_fp8_e4m3>::load<kAligned>(codes, column, length),
            column < length && block_stride ? scales[column / kScaleGroup * block_stride] : 1};
  }
};

// blockIdx.x is the expert. Its blocks take its rows in turn.
template <class Target, class Row>
__global__ void __launch_bounds__(kMaxTeam)
    encode_counted_rows(const __grid_constant__ Operand args) {
  if (args.ready == Ready::kAfterPrevious) wait_for_previous_kernel();
  if (args.ready == Ready::kNow) see_settled_data(args.x);
  if (args.followed) start_next_kernel();
  const int count =
      args.counts ? min(__ldcg(args.counts + blockIdx.x), args.capacity) : args.capacity;
  if (args.ready == Ready::kCountsNow) wait_for_previous_kernel();
#pragma unroll 1
  for (int first = blockIdx.y * blockDim.y; first < count; first += gridDim.y * blockDim.y) {
    const bool in_use = first + threadIdx.y < count;
    const int index = blockIdx.x * args.capacity + first + threadIdx.y;
    Target::encode(args, Row(args, index, in_use), index, in_use, SameRow{});
    if (std::is_same_v<Target, ToFp8<QGEMM_PER_TOKEN>>) __syncthreads();
  }
  if (args.ready == Ready::kNow && blockIdx.y == 0) wait_for_previous_kernel();
}

template <template <class, bool> class Rows, class T>
void launch_rows(const Operand& args, void* stream) {
  // More blocks than this would only make an empty expert take longer.
  constexpr int kBlocksPerMultiprocessor = 16;
  const int most_blocks =
      std::max(kBlocksPerMultiprocessor * multiprocessor_count() / args.experts, 1);
  with_alignment<Rows, T>(args, [&](auto tag) {
    using Row = typename decltype(tag)::type;
    LaunchShape shape = team_shape(args.capacity, args.q_pitch, Row::kHeld);
    shape.grid = dim3(args.experts, std::min<int>(shape.grid.x, most_blocks));
    with_target(args.activations, [&](auto target) {
      launch(encode_counted_rows<decltype(target), Row>, shape, stream, args);
    });
  });
}

}  // namespace

void make_operand(const Operand& args, void* stream) {
  if (args.gated) return launch_rows<ActivatedRow, nv_bfloat16>(args, stream);
  if (args.x_scale.data) return launch_rows<DequantizedRow, uint8_t>(args, stream);
  with_dtype(args.x_dtype,
             [&](auto element) { launch_rows<StoredRow, decltype(element)>(args, stream); });
}

}  // namespace qgemm
