// qgemm_pack: packs a weight that lies on a GPU. On the CPU that is the work of formats/, in NumPy.
#include "device.h"
#include "qgemm_pack.h"
#include "weight.h"

namespace qgemm::ops {
namespace {

// Paddle hides a view's strides from an operator, so a transposed one comes as the [.., K, N] that
// it views.
Shape logical_shape(Shape shape, bool transposed, const char* name) {
  require(shape.size() == 2 || shape.size() == 3, name, " must have two or three axes, got ",
          shape.size());
  if (transposed) std::swap(shape.rbegin()[0], shape.rbegin()[1]);
  return shape;
}

struct WeightSizes {
  const FormatTraits& format;
  Shape leading;                   // [E] or []
  int64_t experts, n, k, columns;  // columns is K, unless the tensor holds two values in a byte

  WeightSizes(const std::string& name, const Shape& stored, bool transposed, bool quantized)
      : format(format_named(name, "format")), leading(logical_shape(stored, transposed, "weight")) {
    require(format.format != QGEMM_W4A8_SGLANG && !format.weight_only(),
            "format must be one that pack_weight makes, got '", name, "'");
    n = leading.rbegin()[1], columns = leading.back();
    k = quantized ? columns * values_per_byte() : columns;
    leading.resize(leading.size() - 2);
    experts = leading.empty() ? 1 : leading[0];
    require_within(experts, "the number of experts", 1, QGEMM_MAX_EXPERTS);
    require_within(n, "N", 1, QGEMM_MAX_CHANNELS);
    require_within(k, "K", 1, QGEMM_MAX_CHANNELS);
  }

  Shape of_each_expert(const Shape& axes) const {
    Shape shape = leading;
    shape.insert(shape.end(), axes.begin(), axes.end());
    return shape;
  }

  bool is_int4() const { return format.scale_of == ScaleOf::kGroupOfChannel; }
  bool is_mxfp4() const { return format.format == QGEMM_MXFP4; }
  int values_per_byte() const { return is_mxfp4() ? 2 : 1; }
  int64_t pitch() const { return round_up(k, QGEMM_ALIGNMENT) / values_per_byte(); }
  Shape values() const { return of_each_expert({n, pitch()}); }

  DataType values_dtype() const {
    return is_int4() ? DataType::INT8 : is_mxfp4() ? DataType::UINT8 : DataType::FLOAT8_E4M3FN;
  }

  Shape scales() const {
    if (is_mxfp4()) return of_each_expert({n, ceil_div(k, QGEMM_MX_GROUP)});
    if (format.scale_of == ScaleOf::kChannel) return of_each_expert({n});
    return of_each_expert({is_int4() ? n : ceil_div(n, kBlockN), ceil_div(k, kBlockK)});
  }

  // Of data, meta and scale. A format with no metadata gets a placeholder.
  std::vector<Shape> packed() const {
    if (format.strided) return {values(), {1}, scales()};
    const PackedSizes sizes = format.sizes(n, k);
    const auto [a, b, c] = sizes.shape;
    if (is_int4()) return {of_each_expert({a, b, c}), {1}, of_each_expert({a, b, kBlockN})};
    if (is_mxfp4()) return {of_each_expert({a, b, c}), {1}, of_each_expert({sizes.scales})};
    return {of_each_expert({a, b}), of_each_expert({a, sizes.meta_words / a}), of_each_expert({a})};
  }

  qgemm_matrices locate(const Tensor& tensor, bool transposed) const {
    return {data_or_null(tensor), n * columns, transposed ? 1 : columns, transposed ? n : 1};
  }

  template <class Args>
  Args arguments() const {
    Args args = {};
    args.format = format.format, args.experts = experts, args.n = n, args.k = k;
    return args;
  }
};

// `refused` holds the flags of qgemm_quantize_weight and qgemm_pack, of those that are called.
Shape refused_shape(const FormatTraits& format, bool quantized) {
  return {quantized || format.strided ? 1 : 2};
}

std::vector<DataType> output_dtypes(const FormatTraits& format, bool bf16_scales) {
  const bool nibbles = format.format == QGEMM_W4A8 || format.format == QGEMM_MXFP4;
  return {nibbles ? DataType::UINT8 : DataType::FLOAT8_E4M3FN, DataType::INT32,
          bf16_scales ? DataType::BFLOAT16 : DataType::FLOAT32, DataType::INT32};
}

// With `given_scales`, `weight` holds values that are quantized already. The other outputs mean
// nothing unless all of `refused` is zero.
std::vector<Tensor> pack(const Tensor& weight, const Tensor& given_scales, const Tensor& mask,
                         const std::string& format, bool transposed, bool mask_transposed,
                         bool prune, bool bf16_scales) {
  const Device device(weight);
  const bool quantized = given_scales.defined();
  const WeightSizes sizes(format, weight.shape(), transposed, quantized);
  require(!bf16_scales || sizes.format.takes_scales(QGEMM_BF16), "a ", format,
          " weight has float32 scales");
  auto rounding = sizes.arguments<qgemm_quantize_weight_args>();
  if (quantized) {
    require(!prune && !mask.defined(), "prune and mask do not go with scales");
    require_dtype(weight, "weight", {sizes.values_dtype()});
    require_values(given_scales, "scales", {DataType::FLOAT32},
                   common::product(common::make_ddim(sizes.scales())), weight);
    require_contiguous(given_scales, "scales");
  } else {
    rounding.weight_dtype = float_dtype(weight, "weight");
  }
  require_contiguous(weight, "weight");
  if (mask.defined()) {
    require_values(mask, "mask", {DataType::BOOL}, weight.numel(), weight);
    require(logical_shape(mask.shape(), mask_transposed != transposed, "mask") == weight.shape(),
            "mask must have the weight's shape, got [", mask.dims(), "]");
    require_contiguous(mask, "mask");
  }
  require(!device.is_cpu(), "weight must be on a GPU: pack_weight packs a CPU tensor with NumPy");

  const auto shapes = sizes.packed();
  const auto dtypes = output_dtypes(sizes.format, bf16_scales);
  const Tensor meta = allocate(shapes[1], dtypes[1], weight);
  const Tensor refused = allocate(refused_shape(sizes.format, quantized), dtypes[3], weight);
  auto layout = sizes.arguments<qgemm_pack_args>();
  layout.values = sizes.locate(weight, transposed);
  layout.refused = data_or_null<int32_t>(refused);

  Tensor values, scales = given_scales;
  if (!quantized) {
    values = allocate(sizes.values(), dtypes[0], weight);
    scales = allocate(sizes.scales(), DataType::FLOAT32, weight);
    rounding.weight = layout.values;
    rounding.prune = prune;
    rounding.mask = sizes.locate(mask, mask_transposed);
    rounding.values = data_or_null(values);
    rounding.scales = data_or_null<float>(scales);
    rounding.refused = layout.refused++;
    device.launch(QGEMM_KERNEL(qgemm_quantize_weight), rounding);
    if (sizes.format.strided) return {values, meta, scales, refused};
    layout.values = {rounding.values, sizes.n * sizes.pitch(), sizes.pitch(), 1};
  }

  const Tensor data = allocate(shapes[0], dtypes[0], weight);
  const Tensor scale = allocate(shapes[2], dtypes[2], weight);
  layout.scales = data_or_null<float>(scales);
  layout.w = data_or_null(data);
  layout.w_meta = data_or_null(meta);
  layout.w_scale = data_or_null(scale);
  layout.w_scale_dtype = bf16_scales ? QGEMM_BF16 : QGEMM_FP32;
  device.launch(QGEMM_KERNEL(qgemm_pack), layout);
  if (sizes.format.strided) {
    const int64_t bytes = scale.numel() * sizeof(float);
    device.copy_rows(layout.w_scale, bytes, layout.scales, bytes, bytes, 1);
  }
  return {data, meta, scale, refused};
}

std::vector<Shape> infer_shape(const Shape& weight, const paddle::optional<Shape>& scales,
                               const paddle::optional<Shape>&, const std::string& format,
                               bool transposed, bool, bool, bool) {
  const WeightSizes sizes(format, weight, transposed, scales.is_initialized());
  auto shapes = sizes.packed();
  shapes.push_back(refused_shape(sizes.format, scales.is_initialized()));
  return shapes;
}

std::vector<DataType> infer_dtype(DataType, const paddle::optional<DataType>&,
                                  const paddle::optional<DataType>&, const std::string& format,
                                  bool, bool, bool, bool bf16_scales) {
  return output_dtypes(format_named(format, "format"), bf16_scales);
}

}  // namespace
}  // namespace qgemm::ops

PD_BUILD_OP(qgemm_pack)
    .Inputs({"weight", paddle::Optional("scales"), paddle::Optional("mask")})
    .Attrs({"format: std::string", "transposed: bool", "mask_transposed: bool", "prune: bool",
            "bf16_scales: bool"})
    .Outputs({"data", "meta", "scale", "refused"})
    .SetKernelFn(PD_KERNEL(qgemm::ops::pack))
    .SetInferShapeFn(PD_INFER_SHAPE(qgemm::ops::infer_shape))
    .SetInferDtypeFn(PD_INFER_DTYPE(qgemm::ops::infer_dtype));
