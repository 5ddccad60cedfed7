// The one way to make a GEMM's activations. Three policies adapt it:
//   a Row gives the values: as they are stored, or computed on the way;
//   a Target says what they become;
//   a Placement says which rows of the output receive them.
#pragma once

#include "quantize/encoding.h"
#include "quantize/team.cuh"

namespace qgemm {

constexpr int kScaleGroup = kHalfWarp * kVectorWidth;

template <class T, bool kAlignedRows>
struct StoredRow {
  using Value = T;
  static constexpr bool kAligned = kAlignedRows;
  static constexpr int kHeld = kAligned ? 8 / sizeof(T) : 1;  // 64 bytes, or 8 loads, in flight

  const T* x;
  unsigned length;

  __device__ StoredRow(const qgemm_quantize_args& args, int row, bool in_use)
      : x(static_cast<const T*>(args.x) + int64_t{row} * args.k), length(in_use ? args.k : 0) {}

  __device__ Vector<T> load(unsigned column) const {
    return Vector<T>::template load<kAligned>(x, column, length);
  }
};

struct SameRow {
  template <class Write>
  __device__ void operator()(const qgemm_quantize_args& args, int row, Write write) const {
    const int expert = unsigned(row) / args.capacity;
    write(args.q_pitch * row, args.scale_expert_stride * expert +
                                  args.scale_row_stride * (row - expert * args.capacity));
  }
};

__device__ inline bool row_in_use(const qgemm_quantize_args& args, unsigned row) {
  if (row >= unsigned(args.experts * args.capacity)) return false;
  return !args.counts || int(row % args.capacity) < args.counts[row / args.capacity];
}

// This thread's share of a row's amax, from `column` on.
template <class Row>
__device__ Magnitude amax_from(const Row& row, unsigned column) {
  Magnitude amax = 0;
#pragma unroll 1
  for (Piece<Row> piece; column < row.length; column += piece.length()) {
    piece.read(row, column);
    amax = max(amax, piece.amax());
  }
  return amax;
}

// The scale that all of a row shares. Leaves the row's first piece in `piece`.
template <qgemm_granularity kGranularity, class Row>
__device__ float row_scale(const qgemm_quantize_args& args, int partials, const Row& row,
                           Piece<Row>& piece) {
  // Only what lies past the registers' reach is read twice.
  Magnitude amax = kGranularity == QGEMM_PER_TOKEN ? amax_from(row, piece.length()) : 0;
  piece.read(row, 0);
  if constexpr (kGranularity == QGEMM_PER_TOKEN) {
    return dynamic_scale(team_max(max(amax, piece.amax())), args.power_of_two);
  } else if constexpr (kGranularity == QGEMM_PER_TENSOR) {
    for (int i = thread_in_block(); i < partials; i += blockDim.x * blockDim.y) {
      amax = max(amax, __float_as_uint(args.workspace[i]));
    }
    const float scale = dynamic_scale(block_max(amax), args.power_of_two);
    if (blockIdx.x == 0 && thread_in_block() == 0) *args.scale = scale;
    return scale;
  } else {
    return kGranularity == QGEMM_STATIC_TENSOR ? *args.scale : 1.0f;
  }
}

// Dividing the padding would not give zeros if the scale is negative or NaN.
template <bool kAligned>
__device__ void clear_padding(Vector<uint8_t>& codes, unsigned column, unsigned k) {
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int valid = kAligned ? (column < k ? 4 : 0) : int(k - column) - 4 * i;
    if (valid < 4) codes.words[i] &= (1u << 8 * max(valid, 0)) - 1;
  }
}

// A team's work on one row. All of the block's teams call it together. `partials` counts the maxima
// that an earlier kernel left in the workspace, for QGEMM_PER_TENSOR.
template <qgemm_granularity kGranularity, class Row, class Placement>
__device__ __forceinline__ void quantize_row(const qgemm_quantize_args& args, const Row& row,
                                             unsigned index, bool in_use,
                                             const Placement& placement, int partials = 0) {
  constexpr bool kPerBlock = kGranularity == QGEMM_PER_BLOCK;
  const unsigned k = args.k, pitch = args.q_pitch;
  Piece<Row> piece;
  const float shared_scale = row_scale<kGranularity>(args, partials, row, piece);
  while (true) {
    float scales[Row::kHeld];
    Vector<uint8_t> codes[Row::kHeld];
#pragma unroll
    for (int i = 0; i < Row::kHeld; ++i) {
      scales[i] = kPerBlock
                      ? dynamic_scale(half_warp_max(amax_of(piece.vectors[i])), args.power_of_two)
                      : shared_scale;
      codes[i] = Encoder(scales[i])(piece.vectors[i]);
      clear_padding<Row::kAligned>(codes[i], piece.column(i), k);
    }
    const auto write = [&](int64_t q_offset, int64_t scale_offset) {
#pragma unroll
      for (int i = 0; i < Row::kHeld; ++i) {
        const unsigned column = piece.column(i);
        codes[i].template store<Row::kAligned>(static_cast<uint8_t*>(args.q) + q_offset, column,
                                               pitch);
        if (kPerBlock ? column % kScaleGroup == 0 && column < k
                      : kGranularity == QGEMM_PER_TOKEN && i == 0 && column == 0) {
          args.scale[scale_offset + column / kScaleGroup * args.scale_block_stride] = scales[i];
        }
      }
    };
    if (in_use) placement(args, index, write);
    if (piece.start + piece.length() >= pitch) return;
    piece.read(row, piece.start + piece.length());
  }
}

template <qgemm_granularity kGranularity>
struct ToFp8 {
  template <class... Arguments>
  __device__ __forceinline__ static void encode(const Arguments&... arguments) {
    quantize_row<kGranularity>(arguments...);
  }
};

// fp16 stays as it is, and anything else is rounded to bf16.
struct To16Bits {
  template <class Row, class Placement>
  __device__ __forceinline__ static void encode(const qgemm_quantize_args& args, const Row& row,
                                                unsigned index, bool in_use,
                                                const Placement& placement, int = 0) {
    using Out = std::conditional_t<std::is_same_v<typename Row::Value, half>, half, nv_bfloat16>;
    if (!in_use) return;
    Piece<Row> piece;
#pragma unroll 1
    for (unsigned start = 0; start < args.k; start += piece.length()) {
      piece.read(row, start);
      placement(args, index, [&](int64_t offset, int64_t) {
#pragma unroll
        for (int i = 0; i < Row::kHeld; ++i) {
          piece.vectors[i].template rounded<Out>().template store<true>(
              static_cast<Out*>(args.q) + offset, piece.column(i), args.k);
        }
      });
    }
  }
};

template <class Body>
void with_target(Activations activations, Body body) {
  if (activations == Activations::k16Bit) return body(To16Bits{});
  if (activations == Activations::kFp8ByBlock) return body(ToFp8<QGEMM_PER_BLOCK>{});
  body(ToFp8<QGEMM_PER_TOKEN>{});
}

template <class Target, class Row, class Placement>
__global__ void __launch_bounds__(kMaxTeam)
    encode_rows_kernel(const Encoding args, const Placement placement, const int partials) {
  wait_for_previous_kernel();
  if (args.followed) start_next_kernel();
  const unsigned index = blockIdx.x * blockDim.y + threadIdx.y;
  const bool in_use = row_in_use(args, index);
  // An idle team stays for its neighbours' shuffles and barriers; block 0 owes the tensor's scale.
  if (args.counts && !__syncthreads_or(in_use || blockIdx.x == 0)) return;
  Target::encode(args, Row(args, index, in_use), index, in_use, placement, partials);
}

// Calls `body` with the row type, Row<T, true> or Row<T, false>, that the arguments allow.
template <template <class, bool> class Row, class T, class Body>
void with_alignment(const qgemm_quantize_args& args, Body body) {
  const bool aligned =
      Vector<T>::aligned(args.x, args.k) && Vector<uint8_t>::aligned(args.q, args.q_pitch);
  aligned ? body(std::common_type<Row<T, true>>{}) : body(std::common_type<Row<T, false>>{});
}

template <class Row>
LaunchShape rows_shape(const qgemm_quantize_args& args) {
  return team_shape(args.experts * args.capacity, args.q_pitch, Row::kHeld);
}

// Calls `body` with the Target, and the type of Row, for rows that are stored; unless there are
// none.
template <class Body>
void with_stored_rows(const Encoding& args, Body body) {
  if (args.experts == 0 || args.capacity == 0) return;
  with_dtype(args.x_dtype, [&](auto element) {
    with_alignment<StoredRow, decltype(element)>(args, [&](auto row) {
      with_target(args.activations, [&](auto target) { body(target, row); });
    });
  });
}

}  // namespace qgemm
