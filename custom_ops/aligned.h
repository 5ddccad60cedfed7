// TMA reads from aligned addresses at aligned pitches. Any other operand is copied.
#pragma once

#include "device.h"
#include "weight.h"

namespace qgemm::ops {

// The copies live as long as this object.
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

  // `args` is a qgemm_matmul_args or a qgemm_projection.
  template <class Args>
  void align_weight(Args& args, const WeightTensors& tensors, int64_t k) {
    if (traits_of(args.format).strided) {
      return align_rows(args.w, args.w_pitch, k, rows_of(tensors.data));
    }
    align_whole(args.w, tensors.data);
    align_whole(args.w_scale.data, tensors.scale);
    if (args.w_meta) align_whole(args.w_meta, tensors.meta);
  }

 private:
  static bool is_aligned(const void* data) {
    return reinterpret_cast<uintptr_t>(data) % QGEMM_ALIGNMENT == 0;
  }

  void align_whole(const void*& data, const Tensor& tensor) {
    if (is_aligned(data)) return;
    int64_t bytes = tensor.numel() * phi::SizeOf(tensor.dtype());
    align_rows(data, bytes, bytes, 1);
  }

  const Device& device_;
  const Tensor& x_;
  std::vector<Tensor> copies_;
};

}  // namespace qgemm::ops
