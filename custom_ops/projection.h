// The C interface has a weight's members twice: in a GEMM's arguments and in qgemm_projection.
#pragma once

#include "qgemm_moe.h"

namespace qgemm {

inline void set_weight(qgemm_matmul_args& args, const qgemm_projection& weight) {
  args.format = weight.format;
  args.w = weight.w;
  args.w_pitch = weight.w_pitch;
  args.w_meta = weight.w_meta;
  args.w_scale = weight.w_scale;
  args.w_scale_dtype = weight.w_scale_dtype;
  args.bias = weight.bias;
  args.bias_expert_stride = weight.bias_expert_stride;
  args.bias_dtype = weight.bias_dtype;
}

}  // namespace qgemm
