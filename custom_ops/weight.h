// A packed weight's tensors, checked against formats/table.h.
#pragma once

#include "checks.h"
#include "formats/table.h"
#include "qgemm.h"

namespace qgemm::ops {

// What the operator calls each tensor.
struct WeightNames {
  const char *data, *meta, *scale, *bias;
};

// An input that was not given is undefined.
struct WeightTensors {
  const Tensor &data, &meta, &scale, &bias;
};

struct CheckedWeight {
  int32_t experts;
  qgemm_projection projection;
};

const FormatTraits& format_named(std::string_view value, const char* name);

// Checks that the tensors lie on x's device and hold one expert, or a stack of them, of N channels
// by K. `scale_axes` is as in scales.h, and matters only to a format that is strided.
CheckedWeight checked_weight(const WeightTensors& tensors, const WeightNames& names,
                             const FormatTraits& format, int64_t n, int64_t k,
                             std::string_view scale_axes, const Tensor& x);

}  // namespace qgemm::ops
