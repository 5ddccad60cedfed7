#include "weight.h"

#include <algorithm>

#include "scales.h"

namespace qgemm::ops {
namespace {

struct WeightReader {
  const WeightTensors& tensors;
  const WeightNames& names;
  const FormatTraits& format;
  const int64_t n, k;
  const Tensor& x;

  PackedSizes sizes = format.sizes(n, k);
  int32_t experts = 0;
  qgemm_projection projection = {};

  void read_data() {
    require(n % format.n_multiple == 0 && k % format.k_multiple == 0, "a ", format.name,
            " weight needs N a multiple of ", format.n_multiple, " and K of ", format.k_multiple,
            ", got N ", n, " and K ", k);
    const Tensor& data = tensors.data;
    if (format.strided) {
      // Layers keep FP8 as raw bytes, which paddle.save preserves. int8 would be another number.
      require_dtype(data, names.data, {DataType::FLOAT8_E4M3FN, DataType::UINT8});
      sizes.shape[1] = columns_of(data, names.data);
      require(sizes.shape[1] >= k, names.data, " must have at least K = ", k, " columns, got ",
              sizes.shape[1]);
    } else {
      require_dtype(data, names.data, {DataType::FLOAT8_E4M3FN, DataType::UINT8, DataType::INT8});
    }
    require_same_place(data, names.data, x);
    count_experts();
    projection.format = format.format;
    projection.w = data_or_null(data);
    projection.w_pitch = columns_of(data, names.data);
  }

  void count_experts() {
    const auto& dims = tensors.data.dims();
    const int axes = sizes.shape[2] ? 3 : 2, leading = dims.size() - axes;
    if ((leading != 0 && leading != 1) ||
        !std::equal(sizes.shape, sizes.shape + axes, dims.Get() + leading)) {
      fail(Error::kValue, names.data, " must have shape [", common::DDim(sizes.shape, axes),
           "] for each expert of a ", format.name, " weight with N ", n, " and K ", k, ", got [",
           dims, "]");
    }
    require_within(leading ? dims[0] : 1, "the number of experts", 1, QGEMM_MAX_EXPERTS);
    experts = leading ? dims[0] : 1;
  }

  void read_meta() {
    if (format.sizes(1, 1).meta_words == 0) return;
    require(tensors.meta.defined(), "a ", format.name, " weight needs ", names.meta);
    require_values(tensors.meta, names.meta, {DataType::INT32}, experts * sizes.meta_words, x);
    projection.w_meta = data_or_null(tensors.meta);
  }

  void read_scales(std::string_view axes) {
    const Tensor& scale = tensors.scale;
    if (format.scale_dtypes == (kBf16 | kFp32)) {
      require_dtype(scale, names.scale, {DataType::BFLOAT16, DataType::FLOAT32});
    } else if (format.scale_dtypes != kAnyFloat) {
      require_dtype(scale, names.scale,
                    {format.scale_dtypes == kFp32 ? DataType::FLOAT32 : DataType::BFLOAT16});
    }
    projection.w_scale_dtype = float_dtype(scale, names.scale);
    if (format.strided) {
      const int64_t rows = format.scale_of == ScaleOf::kBlock ? ceil_div(n, kBlockN) : n;
      const int64_t blocks = format.scale_of == ScaleOf::kChannel ? 1 : ceil_div(k, kBlockK);
      projection.w_scale = locate_scales(scale, names.scale, axes, {experts, rows, blocks}, x);
    } else {
      require_size(scale, names.scale, experts * sizes.scales);
      require_same_place(scale, names.scale, x);
      require_contiguous(scale, names.scale);
      projection.w_scale.data = data_or_null(scale);
    }
  }

  void read_bias() {
    const Tensor& bias = tensors.bias;
    if (!bias.defined()) return;
    projection.bias_dtype = float_dtype(bias, names.bias);
    require_same_place(bias, names.bias, x);
    const int64_t rows = rows_of(bias);
    require(columns_of(bias, names.bias) == n && (rows == 1 || rows == experts), names.bias,
            " must have shape [", n, "] or [", experts, ", ", n, "], got [", bias.dims(), "]");
    projection.bias = data_or_null(bias);
    projection.bias_expert_stride = rows == 1 ? 0 : n;
  }
};

}  // namespace

const FormatTraits& format_named(std::string_view value, const char* name) {
  for (const FormatTraits& format : kFormats) {
    if (value == format.name) return format;
  }
  std::string names;
  for (const FormatTraits& format : kFormats) (names += names.empty() ? "" : " or ") += format.name;
  fail(Error::kValue, name, " must be ", names, ", got '", value, "'");
}

CheckedWeight checked_weight(const WeightTensors& tensors, const WeightNames& names,
                             const FormatTraits& format, int64_t n, int64_t k,
                             std::string_view scale_axes, const Tensor& x) {
  WeightReader reader{tensors, names, format, n, k, x};
  reader.read_data();
  reader.read_meta();
  reader.read_scales(scale_axes);
  reader.read_bias();
  return {reader.experts, reader.projection};
}

}  // namespace qgemm::ops
