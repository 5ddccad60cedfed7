// The parts of a call's scratch memory.
#pragma once

#include <cstdint>

#include "formats/table.h"

namespace qgemm {

// A GEMM's activations, as its format takes them.
struct OperandRows {
  void* data;
  int64_t pitch;  // in bytes
  float* scales;  // null for 16-bit rows
};

class Allocator {
 public:
  // With a null `base` only `bytes` is of use. No part is null even then, as a plan may depend on
  // which pointers are given.
  explicit Allocator(void* base)
      : start_(base ? on_line(reinterpret_cast<uintptr_t>(base)) : kLine), next_(start_) {}

  // Enough for what has been taken, at any base.
  int64_t bytes() const { return next_ == start_ ? 0 : next_ - start_ + kLine - 1; }

  template <class T>
  T* take(int64_t count) {
    const uintptr_t part = on_line(next_);
    next_ = part + count * sizeof(T);
    return reinterpret_cast<T*>(part);
  }

  OperandRows take_rows(int64_t rows, int64_t k, const FormatTraits& format) {
    const int64_t pitch = (k * format.activation_bytes() + QGEMM_ALIGNMENT - 1) & -QGEMM_ALIGNMENT;
    void* const data = take<uint8_t>(rows * pitch);
    if (format.weight_only()) return {data, pitch};
    return {data, pitch, take<float>(rows * (format.block_scales() ? packed_sizes::blocks(k) : 1))};
  }

 private:
  // A part that starts on a line of the L2 has rows that touch the fewest.
  static constexpr int kLine = 128;

  static uintptr_t on_line(uintptr_t address) { return (address + kLine - 1) / kLine * kLine; }

  uintptr_t start_, next_;
};

}  // namespace qgemm
