// What a format's folder gives to the C interface that packs weights.
#pragma once

#include "qgemm_pack.h"

namespace qgemm::pack {

// Each launches its kernels, on arguments that have been checked.
struct Packer {
  void (*round)(const qgemm_quantize_weight_args&, void* stream);
  void (*lay_out)(const qgemm_pack_args&, void* stream);
};

extern const Packer kRowMajorFp8Packer, kSparseFp8Packer, kW4a8Packer, kMxfp4Packer;
extern const Packer kW4a16Packer, kW4a16G64Packer, kW4a16G32Packer, kW8a16Packer, kNvfp4Packer;

// The rounding of all three FP8 formats.
void round_weight_to_fp8(const qgemm_quantize_weight_args& args, void* stream);

}  // namespace qgemm::pack
