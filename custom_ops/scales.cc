#include "scales.h"

#include <array>

namespace qgemm::ops {
namespace {

constexpr std::string_view kLetters = "erk";
constexpr const char* kAxisNames[] = {"experts", "rows", "blocks along K"};

using PerAxis = std::array<int64_t, kLetters.size()>;

PerAxis strides_of(const Tensor& tensor, const char* name, std::string_view axes,
                   const PerAxis& extents) {
  const auto& dims = tensor.dims();
  const int named = axes.size(), leading = dims.size() - named;
  require(leading >= 0, name, " must have ", named, " axes, got shape [", dims, "]");
  if (named == 0) {
    require_size(tensor, name, 1);
  } else if (leading > 0) {
    require_contiguous(tensor, name);
  }

  PerAxis strides = {};
  int64_t remaining = tensor.numel();
  for (int i = named - 1; i >= 0; --i) {
    const size_t axis = kLetters.find(axes[i]);
    const int64_t length = i > 0 ? dims[leading + i] : remaining;
    require(length == 1 || length == extents[axis], name, " must cover ", extents[axis], " ",
            kAxisNames[axis], ", got ", length, " in shape [", dims, "]");
    if (length > 1) strides[axis] = tensor.strides()[leading + i];
    require(0 <= strides[axis] && strides[axis] <= INT32_MAX, name,
            " must have strides from 0 to 2^31 - 1, got [", tensor.strides(), "]");
    remaining /= length;
  }
  return strides;
}

}  // namespace

qgemm_scales locate_scales(const Tensor& tensor, const char* name, std::string_view axes,
                           const ScaleExtents& extents, const Tensor& x) {
  require_dtype(tensor, name, {DataType::FLOAT32});
  require_same_place(tensor, name, x);
  for (size_t i = 0; i < axes.size(); ++i) {
    require(kLetters.find(axes[i]) != kLetters.npos && axes.find(axes[i]) == i, name,
            "'s axes must be distinct letters of '", kLetters, "', got '", axes, "'");
  }
  if (extents.rows == 0) return {};

  const PerAxis strides =
      strides_of(tensor, name, axes, {extents.experts, extents.rows, extents.blocks});
  return {tensor.data(), strides[0], strides[1], strides[2]};
}

}  // namespace qgemm::ops
