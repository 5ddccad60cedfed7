// The C interface that packs weights: check the arguments, and hand them to the format's packer.
#include "pack/packer.h"
#include "pack/unpacked.h"
#include "quantize/vector.cuh"

namespace qgemm::pack {
namespace {

const Packer& packer_of(qgemm_format format) {
  switch (format) {
    case QGEMM_SPARSE_FP8:
      return kSparseFp8Packer;
    case QGEMM_FP8:
    case QGEMM_BLOCK_FP8:
      return kRowMajorFp8Packer;
    case QGEMM_W4A8:
      return kW4a8Packer;
    case QGEMM_MXFP4:
      return kMxfp4Packer;
    case QGEMM_W4A16:
      return kW4a16Packer;
    case QGEMM_W4A16_G64:
      return kW4a16G64Packer;
    case QGEMM_W4A16_G32:
      return kW4a16G32Packer;
    case QGEMM_W8A16:
      return kW8a16Packer;
    case QGEMM_NVFP4:
      return kNvfp4Packer;
    default:
      throw std::invalid_argument("format must be a qgemm_format that packs on the GPU");
  }
}

bool is_aligned(const void* data, int bytes = QGEMM_ALIGNMENT) {
  return data && reinterpret_cast<uintptr_t>(data) % bytes == 0;
}

template <class Args>
void check_call(const Args& args) {
  require(1 <= args.experts && args.experts <= QGEMM_MAX_EXPERTS,
          "experts must be from 1 to QGEMM_MAX_EXPERTS");
  require(
      1 <= args.n && args.n <= QGEMM_MAX_CHANNELS && 1 <= args.k && args.k <= QGEMM_MAX_CHANNELS,
      "n and k must be from 1 to QGEMM_MAX_CHANNELS");
  require(is_aligned(args.refused, sizeof(int32_t)), "refused must point to an int32_t");
  const Unpacked unpacked = unpacked_of(args.format);
  require(!unpacked.zeros || args.zeros, "zeros must be given for this format");
  require(!unpacked.global_scales || is_aligned(args.global_scales, sizeof(float)),
          "global_scales must point to floats for this format");
}

void quantize_weight(const qgemm_quantize_weight_args& args, void* stream) {
  const Packer& packer = packer_of(args.format);
  check_call(args);
  require(args.format == QGEMM_SPARSE_FP8 || !(args.prune || args.mask.data),
          "prune and mask go with QGEMM_SPARSE_FP8 only");
  require(!(args.prune && args.mask.data),
          "prune and mask both say what to keep; give one of them");
  require(is_aligned(args.values), "values must be given, and aligned to QGEMM_ALIGNMENT");
  require(is_aligned(args.scales, sizeof(float)), "scales must point to floats");
  with_dtype(args.weight_dtype, [&](auto element) {
    require(is_aligned(args.weight.data, sizeof element),
            "weight must point to values of its dtype");
  });
  packer.round(args, stream);
}

void lay_out(const qgemm_pack_args& args, void* stream) {
  const Packer& packer = packer_of(args.format);
  check_call(args);
  require(args.values.data, "values must be given");
  require(is_aligned(args.w), "w must be given, and aligned to QGEMM_ALIGNMENT");
  if (const FormatTraits& format = traits_of(args.format); !format.strided) {
    require(is_aligned(args.scales, sizeof(float)), "scales must point to floats");
    require(is_aligned(args.w_scale), "w_scale must be given, and aligned to QGEMM_ALIGNMENT");
    require(format.takes_scales(args.w_scale_dtype),
            "w_scale_dtype must be one that the format takes");
    require(format.sizes(1, 1).meta_words == 0 || is_aligned(args.w_meta),
            "w_meta must be given, and aligned to QGEMM_ALIGNMENT");
  }
  packer.lay_out(args, stream);
}

}  // namespace
}  // namespace qgemm::pack

const char* qgemm_quantize_weight(const qgemm_quantize_weight_args* args, void* stream) {
  return qgemm::report([&] { qgemm::pack::quantize_weight(*args, stream); });
}

const char* qgemm_pack(const qgemm_pack_args* args, void* stream) {
  return qgemm::report([&] { qgemm::pack::lay_out(*args, stream); });
}
