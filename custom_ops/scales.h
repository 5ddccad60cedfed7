// Scales in any layout, as the strides that the kernels read them with.
#pragma once

#include "checks.h"

namespace qgemm::ops {

struct ScaleExtents {
  int64_t experts, rows, blocks;
};

// Checks that the float32 `tensor`, on x's device, has a scale for every index within `extents`.
//
// `layout` has a letter for each axis: e (expert), r (row) or k (block along K). The first letter
// takes in any further leading axes; a letter left out, or an axis of length 1, broadcasts. So
// strides follow from the tensor's shape, which may be known only at run time.
//
// Paddle copies a strided view before an operator sees it. Such a view comes as the flat range of
// memory that it spans, with its strides after the letters: "rk,1,64".
qgemm_scales locate_scales(const Tensor& tensor, const char* name, std::string_view layout,
                           const ScaleExtents& extents, const Tensor& x);

}  // namespace qgemm::ops
