// SwiGLU with quantization: the product goes from FP32 registers straight to FP8.
#include "qgemm_moe.h"
#include "quantize/rows.cuh"

namespace qgemm {
namespace {

template <class T, bool kAlignedRows>
struct SwigluRow {
  using Value = float;
  static constexpr bool kAligned = kAlignedRows;
  static constexpr int kHeld = kAligned ? 2 : 1;  // two loads each

  struct Halves {
    Vector<T> gate, up;

    __device__ operator Vector<float>() const {
      Vector<float> product;
#pragma unroll
      for (int i = 0; i < kVectorWidth; ++i) {
        product.set(i, __fdividef(gate[i], 1.0f + __expf(-gate[i])) * up[i]);
      }
      return product;
    }
  };

  const T* gate;
  unsigned length;

  __device__ SwigluRow(const qgemm_quantize_args& args, int row, bool in_use)
      : gate(static_cast<const T*>(args.x) + int64_t{row} * 2 * args.k),
        length(in_use ? args.k : 0) {}

  __device__ Halves load(unsigned column) const {
    return {Vector<T>::template load<kAligned>(gate, column, length),
            Vector<T>::template load<kAligned>(gate + length, column, length)};
  }
};

void swiglu(const qgemm_quantize_args& args, void* stream) {
  check_sizes(args);
  require(args.x_dtype == QGEMM_BF16, "SwiGLU takes bf16");
  require_hopper();
  quantize_each_row<SwigluRow, nv_bfloat16>(args, SameRow{}, stream);
}

}  // namespace
}  // namespace qgemm

const char* qgemm_moe_swiglu(const qgemm_quantize_args* args, void* stream) {
  return qgemm::report([&] { qgemm::swiglu(*args, stream); });
}
