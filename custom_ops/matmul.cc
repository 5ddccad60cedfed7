#include "matmul.h"

#include "cpu/matmul.h"
#include "device.h"

namespace qgemm::ops {
namespace {

// TMA reads from aligned addresses at aligned pitches. Any other operand is copied, and the copy
// lives as long as this object.
class AlignedOperands {
 public:
  AlignedOperands(const Device& device, const Tensor& x) : device_(device), x_(x) {}

  void align_rows(const void*& data, int64_t& pitch, int64_t width, int64_t rows) {
    if (is_aligned(data) && pitch % QGEMM_ALIGNMENT == 0) return;
    const int64_t new_pitch = round_up(width, QGEMM_ALIGNMENT);
    void* copy = copies_.emplace_back(allocate({rows, new_pitch}, DataType::UINT8, x_)).data();
    device_.copy_rows(copy, new_pitch, data, pitch, width, rows);
    data = copy;
    pitch = new_pitch;
  }

  void align_whole(const void*& data, const Tensor& tensor) {
    if (is_aligned(data)) return;
    int64_t bytes = tensor.numel() * phi::SizeOf(tensor.dtype());
    align_rows(data, bytes, bytes, 1);
  }

 private:
  static bool is_aligned(const void* data) {
    return reinterpret_cast<uintptr_t>(data) % QGEMM_ALIGNMENT == 0;
  }

  const Device& device_;
  const Tensor& x_;
  std::vector<Tensor> copies_;
};

void launch(const Device& device, const MatmulCall& call, qgemm_matmul_args args) {
  AlignedOperands operands(device, call.x);
  operands.align_rows(args.a, args.a_pitch, args.k, args.rows);
  if (args.format == QGEMM_FP8 || args.format == QGEMM_BLOCK_FP8) {
    operands.align_rows(args.w, args.w_pitch, args.k, rows_of(call.w));
  } else {
    operands.align_whole(args.w, call.w);
    operands.align_whole(args.w_scale.data, call.w_scale);
    if (args.w_meta) operands.align_whole(args.w_meta, call.w_meta);
  }
  Tensor workspace;
  if (args.grouping == QGEMM_ROW_INDEX) {
    workspace = allocate({args.rows + 2}, DataType::INT32, call.x);
    args.workspace = workspace.data<int32_t>();
  }
  device.launch(QGEMM_KERNEL(qgemm_matmul), args);
}

void multiply(const Device& device, const MatmulCall& call, qgemm_matmul_args args,
              const Tensor& out) {
  if (out.numel() == 0) return;
  args.out = data_or_null(out);
  args.out_dtype = float_dtype(out, "out");
  device.is_cpu() ? cpu::matmul(args) : launch(device, call, args);
}

}  // namespace

DataType output_dtype(const MatmulOptions& options) {
  return choose(options.out_dtype, "out_dtype", {"bfloat16", "float16"}) ? DataType::FLOAT16
                                                                         : DataType::BFLOAT16;
}

Shape output_shape(Shape x, const MatmulOptions& options) {
  require(!x.empty(), "x must have at least one axis, got a scalar");
  x.back() = options.n;
  return x;
}

Tensor matmul(const MatmulCall& call) {
  const qgemm_matmul_args args = checked_args(call);
  const Device device(call.x);
  Tensor out = allocate(output_shape(call.x.shape(), call), output_dtype(call), call.x);
  multiply(device, call, args, out);
  return out;
}

void matmul_into(const Tensor& out, const MatmulCall& call) {
  const qgemm_matmul_args args = checked_args(call);
  require_dtype(out, "out", {output_dtype(call)});
  require_same_place(out, "out", call.x);
  require(columns_of(out, "out") == args.n && rows_of(out) == args.rows, "out must have ",
          args.rows, " rows of N = ", args.n, ", got shape [", out.dims(), "]");
  multiply(Device(call.x), call, args, out);
}

}  // namespace qgemm::ops
