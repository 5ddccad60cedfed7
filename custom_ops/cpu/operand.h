// A projection's input on host memory, in the form that its format takes.
#pragma once

#include <vector>

#include "cpu/numbers.h"
#include "cpu/quantize.h"
#include "cpu/weights.h"
#include "formats/table.h"
#include "sizes.h"

namespace qgemm::cpu {

class Operand {
 public:
  // 16-bit rows are fp16 if their source is, and otherwise bf16.
  Operand(const qgemm_projection& weight, int64_t rows, int64_t k, qgemm_dtype source)
      : format(traits_of(weight.format)),
        weight_(weight),
        rows_(rows),
        k_(k),
        pitch_(k * format.activation_bytes()),
        blocks_(format.block_scales() ? ceil_div(k, kScaleGroup) : 1),
        dtype_(source == QGEMM_FP16 ? QGEMM_FP16 : QGEMM_BF16),
        bytes_(rows * pitch_),
        scales_(rows * blocks_, 1) {}

  // Rounds value(0) to value(k - 1).
  template <class Value>
  void set_row(int64_t row, bool power_of_two, const Value& value) {
    if (format.weight_only()) {
      for (int64_t i = 0; i < k_; ++i) store_float(&bytes_[row * pitch_], dtype_, i, value(i));
      return;
    }
    std::vector<float> values(k_);
    for (int64_t i = 0; i < k_; ++i) values[i] = value(i);
    qgemm_quantize_args args = {};
    args.granularity = format.block_scales() ? QGEMM_PER_BLOCK : QGEMM_PER_TOKEN;
    args.power_of_two = power_of_two;
    args.experts = args.capacity = 1;
    args.k = args.q_pitch = k_;
    args.x = values.data();
    args.x_dtype = QGEMM_FP32;
    args.q = &bytes_[row * pitch_];
    args.scale = &scales_[row * blocks_];
    args.scale_block_stride = 1;
    quantize(args);
  }

  // Takes FP8 with no rounding. scale(block) may vary only if the format has block scales.
  template <class Scale>
  void set_codes(int64_t row, const uint8_t* codes, const Scale& scale) {
    if (format.weight_only()) {
      set_row(row, false, [&](int64_t i) { return kE4m3Values[codes[i]]; });
    } else {
      std::copy_n(codes, k_, &bytes_[row * pitch_]);
    }
    for (int64_t block = 0; block < blocks_; ++block) scales_[row * blocks_ + block] = scale(block);
  }

  // Its product with the weight, but for N, the groups and the output.
  qgemm_matmul_args gemm() const {
    qgemm_matmul_args args = {};
    set_weight(args, weight_);
    args.rows = rows_, args.k = k_;
    args.a = bytes_.data(), args.a_pitch = pitch_, args.a_dtype = dtype_;
    args.a_scale = {scales_.data(), 0, blocks_, 1}, args.a_scale_rows = 1;
    return args;
  }

  const FormatTraits& format;

 private:
  const qgemm_projection& weight_;
  const int64_t rows_, k_, pitch_, blocks_;
  const qgemm_dtype dtype_;
  std::vector<uint8_t> bytes_;
  std::vector<float> scales_;
};

}  // namespace qgemm::cpu
