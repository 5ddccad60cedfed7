// qgemm_pack: packs a weight that lies on a GPU. On the CPU that is the work of formats/, in NumPy.
#include "device.h"
#include "pack/unpacked.h"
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
  const pack::Unpacked unpacked = pack::unpacked_of(format.format);
  Shape leading;                   // [E] or []
  int64_t experts, n, k, columns;  // columns is K, unless the tensor holds two values in a byte

  WeightSizes(const std::string& name, const Shape& stored, bool transposed, bool quantized)
      : format(format_named(name, "format")), leading(logical_shape(stored, transposed, "weight")) {
    require(format.format != QGEMM_W4A8_SGLANG, "format must be one that pack_weight makes, got '",
            name, "'");
    n = leading.rbegin()[1], columns = leading.back();
    k = quantized ? columns * unpacked.values_per_byte() : columns;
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

  int64_t pitch() const { return round_up(k, QGEMM_ALIGNMENT) / unpacked.values_per_byte(); }
  Shape values() const { return of_each_expert({n, pitch()}); }

  DataType values_dtype() const {
    if (unpacked.values == pack::Values::kE4m3) return DataType::FLOAT8_E4M3FN;
    return unpacked.values == pack::Values::kIntegers ? DataType::INT8 : DataType::UINT8;
  }

  Shape scales() const {
    if (!unpacked.scale_columns) return of_each_expert({n});
    return of_each_expert({ceil_div(n, unpacked.scale_rows), ceil_div(k, unpacked.scale_columns)});
  }

  // A format has zero points, global scales or neither.
  bool has_third() const { return unpacked.zeros || unpacked.global_scales; }
  Shape third() const { return unpacked.zeros ? scales() : of_each_expert({n}); }
  DataType third_dtype() const { return unpacked.zeros ? DataType::INT8 : DataType::FLOAT32; }

  // Of data, meta and scale. A format with no metadata gets a placeholder.
  std::vector<Shape> packed() const {
    if (format.strided) return {values(), {1}, scales()};
    const PackedSizes sizes = format.sizes(n, k);
    const auto [a, b, c] = sizes.shape;
    const bool by_block = format.scale_of == ScaleOf::kGroupOfChannel;
    return {of_each_expert(c ? Shape{a, b, c} : Shape{a, b}),
            sizes.meta_words ? of_each_expert({a, sizes.meta_words / a}) : Shape{1},
            of_each_expert(by_block ? Shape{a, b, sizes.scales / a / b} : Shape{sizes.scales})};
  }

  qgemm_matrices locate(const Tensor& tensor, bool transposed) const {
    return {data_or_null(tensor), n * columns, transposed ? 1 : columns, transposed ? n : 1};
  }

  template <class Args>
  Args arguments(const Tensor& third) const {
    Args args = {};
    args.format = format.format, args.experts = experts, args.n = n, args.k = k;
    if (unpacked.zeros) args.zeros = data_or_null<int8_t>(third);
    if (unpacked.global_scales) args.global_scales = data_or_null<float>(third);
    return args;
  }
};

void require_array(const Tensor& tensor, const char* name, DataType dtype, const Shape& shape,
                   const Tensor& weight) {
  require_values(tensor, name, {dtype}, common::product(common::make_ddim(shape)), weight);
  require_contiguous(tensor, name);
}

qgemm_dtype scale_dtype_named(const FormatTraits& format, const std::string& name) {
  const qgemm_dtype dtype = name == "bfloat16"  ? QGEMM_BF16
                            : name == "float16" ? QGEMM_FP16
                                                : QGEMM_FP32;
  require((dtype != QGEMM_FP32 || name == "float32") && format.takes_scales(dtype), "a ",
          format.name, " weight has no ", name, " scales");
  return dtype;
}

// `refused` holds the flags of qgemm_quantize_weight and qgemm_pack, of those that are called.
Shape refused_shape(const FormatTraits& format, bool quantized) {
  return {quantized || format.strided ? 1 : 2};
}

std::vector<DataType> output_dtypes(const FormatTraits& format, const std::string& scale_dtype) {
  constexpr DataType kScales[] = {DataType::BFLOAT16, DataType::FLOAT16, DataType::FLOAT32};
  const bool is_fp8 = pack::unpacked_of(format.format).values == pack::Values::kE4m3;
  return {is_fp8 ? DataType::FLOAT8_E4M3FN : DataType::UINT8, DataType::INT32,
          kScales[scale_dtype_named(format, scale_dtype)], DataType::INT32};
}

// With `given_scales`, `weight` holds values that are quantized already, and `given_third` their
// zero points or global scales. The other outputs mean nothing unless all of `refused` is zero.
std::vector<Tensor> pack_weight(const Tensor& weight, const Tensor& given_scales,
                                const Tensor& given_third, const Tensor& mask,
                                const std::string& format, bool transposed, bool mask_transposed,
                                bool prune, const std::string& scale_dtype) {
  const Device device(weight);
  const bool quantized = given_scales.defined();
  const WeightSizes sizes(format, weight.shape(), transposed, quantized);
  const auto dtypes = output_dtypes(sizes.format, scale_dtype);
  require(given_third.defined() == (quantized && sizes.has_third()),
          "zeros_or_global_scales go with scales, in a format that has them");
  qgemm_dtype weight_dtype = {};
  if (quantized) {
    require(!prune && !mask.defined(), "prune and mask do not go with scales");
    require_dtype(weight, "weight", {sizes.values_dtype()});
    require_array(given_scales, "scales", DataType::FLOAT32, sizes.scales(), weight);
    if (sizes.has_third()) {
      require_array(given_third, "zeros_or_global_scales", sizes.third_dtype(), sizes.third(),
                    weight);
    }
  } else {
    weight_dtype = float_dtype(weight, "weight");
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
  const Tensor meta = allocate(shapes[1], dtypes[1], weight);
  const Tensor refused = allocate(refused_shape(sizes.format, quantized), dtypes[3], weight);
  const Tensor third = quantized || !sizes.has_third()
                           ? given_third
                           : allocate(sizes.third(), sizes.third_dtype(), weight);
  auto layout = sizes.arguments<qgemm_pack_args>(third);
  layout.values = sizes.locate(weight, transposed);
  layout.refused = data_or_null<int32_t>(refused);

  Tensor values, scales = given_scales;
  if (!quantized) {
    values = allocate(sizes.values(), dtypes[0], weight);
    scales = allocate(sizes.scales(), DataType::FLOAT32, weight);
    auto rounding = sizes.arguments<qgemm_quantize_weight_args>(third);
    rounding.weight = layout.values;
    rounding.weight_dtype = weight_dtype;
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
  layout.w_scale_dtype = scale_dtype_named(sizes.format, scale_dtype);
  device.launch(QGEMM_KERNEL(qgemm_pack), layout);
  if (sizes.format.strided) {
    const int64_t bytes = scale.numel() * sizeof(float);
    device.copy_rows(layout.w_scale, bytes, layout.scales, bytes, bytes, 1);
  }
  return {data, meta, scale, refused};
}

std::vector<Shape> infer_shape(const Shape& weight, const paddle::optional<Shape>& scales,
                               const paddle::optional<Shape>&, const paddle::optional<Shape>&,
                               const std::string& format, bool transposed, bool, bool,
                               const std::string&) {
  const WeightSizes sizes(format, weight, transposed, scales.is_initialized());
  auto shapes = sizes.packed();
  shapes.push_back(refused_shape(sizes.format, scales.is_initialized()));
  return shapes;
}

std::vector<DataType> infer_dtype(DataType, const paddle::optional<DataType>&,
                                  const paddle::optional<DataType>&,
                                  const paddle::optional<DataType>&, const std::string& format,
                                  bool, bool, bool, const std::string& scale_dtype) {
  return output_dtypes(format_named(format, "format"), scale_dtype);
}

}  // namespace
}  // namespace qgemm::ops

PD_BUILD_OP(qgemm_pack)
    .Inputs({"weight", paddle::Optional("scales"), paddle::Optional("zeros_or_global_scales"),
             paddle::Optional("mask")})
    .Attrs({"format: std::string", "transposed: bool", "mask_transposed: bool", "prune: bool",
            "scale_dtype: std::string"})
    .Outputs({"data", "meta", "scale", "refused"})
    .SetKernelFn(PD_KERNEL(qgemm::ops::pack_weight))
    .SetInferShapeFn(PD_INFER_SHAPE(qgemm::ops::infer_shape))
    .SetInferDtypeFn(PD_INFER_DTYPE(qgemm::ops::infer_dtype));
