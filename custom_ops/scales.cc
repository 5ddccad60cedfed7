#include "scales.h"

#include <array>

#include "words.h"

namespace qgemm::ops {
namespace {

constexpr std::string_view kLetters = "erk";
constexpr const char* kAxisNames[] = {"experts", "rows", "blocks along K"};

using PerAxis = std::array<int64_t, kLetters.size()>;

PerAxis strides_from_shape(const Tensor& tensor, const char* name, std::string_view axes,
                           const PerAxis& extents) {
  const auto& dims = tensor.dims();
  const int named = axes.size();
  require(dims.size() >= named, name, " must have ", named, " axes, got shape [", dims, "]");
  if (named == 0) require_size(tensor, name, 1);

  PerAxis strides = {};
  int64_t stride = 1;
  for (int i = named - 1; i >= 0; --i) {
    const size_t axis = kLetters.find(axes[i]);
    const int64_t length = i > 0 ? dims[dims.size() - named + i] : tensor.numel() / stride;
    require(length == 1 || length == extents[axis], name, " must cover ", extents[axis], " ",
            kAxisNames[axis], ", got ", length, " in shape [", dims, "]");
    if (length > 1) strides[axis] = stride;
    stride *= length;
  }
  return strides;
}

PerAxis strides_of_view(const Tensor& span, const char* name, std::string_view axes, Words given,
                        const PerAxis& extents) {
  PerAxis strides = {};
  int64_t last = 0;
  for (const char letter : axes) {
    const size_t axis = kLetters.find(letter);
    strides[axis] = given.next_integer("a stride of a scale");
    require(strides[axis] >= 0, name, " must have no negative stride, got ", strides[axis]);
    last += (extents[axis] - 1) * strides[axis];
  }
  require(last < span.numel(), name, " must span ", last + 1, " values with these strides, got ",
          span.numel());
  return strides;
}

}  // namespace

qgemm_scales locate_scales(const Tensor& tensor, const char* name, std::string_view layout,
                           const ScaleExtents& extents, const Tensor& x) {
  require_dtype(tensor, name, {DataType::FLOAT32});
  require_same_place(tensor, name, x);
  Words words(layout, ',');
  const std::string_view axes = words.next();
  for (size_t i = 0; i < axes.size(); ++i) {
    require(kLetters.find(axes[i]) != kLetters.npos && axes.find(axes[i]) == i, name,
            "'s axes must be distinct letters of '", kLetters, "', got '", axes, "'");
  }
  if (extents.rows == 0) return {};

  const PerAxis lengths = {extents.experts, extents.rows, extents.blocks};
  const PerAxis strides = words.empty() ? strides_from_shape(tensor, name, axes, lengths)
                                        : strides_of_view(tensor, name, axes, words, lengths);
  return {tensor.data(), strides[0], strides[1], strides[2]};
}

}  // namespace qgemm::ops
