// Scales in any layout, as the strides that the kernels read them with.
#pragma once

#include "checks.h"

namespace qgemm::ops {

struct ScaleExtents {
  int64_t experts, rows, blocks;
};

// Checks that the float32 `tensor`, on x's device, has a scale for every index within `extents`.
//
// `axes` has a letter for each axis: e (expert), r (row) or k (block along K). The first letter
// of a contiguous tensor takes in any further leading axes; a letter left out, or an axis of
// length 1, broadcasts. A strided view is read where it lies.
qgemm_scales locate_scales(const Tensor& tensor, const char* name, std::string_view axes,
                           const ScaleExtents& extents, const Tensor& x);

}  // namespace qgemm::ops
