// The making of a GEMM's activations.
#pragma once

#include "formats/table.h"
#include "qgemm_quantize.h"

namespace qgemm {

// For 16-bit rows q_pitch counts values, and `scale` is not used.
struct Encoding : qgemm_quantize_args {
  Activations activations;
  bool followed;  // by another kernel of the same call
};

// The last kernel of a call, by token or by block.
inline Encoding by_rows(const qgemm_quantize_args& args) {
  const bool blocks = args.granularity == QGEMM_PER_BLOCK;
  return {args, blocks ? Activations::kFp8ByBlock : Activations::kFp8ByToken, false};
}

// From x, which has the GEMM's rows, to what the GEMM reads.
inline Encoding encoding_for(const qgemm_matmul_args& gemm, const void* x, qgemm_dtype dtype) {
  const FormatTraits& format = traits_of(gemm.format);
  Encoding encoding = {{}, format.activations, true};
  encoding.experts = gemm.grouping == QGEMM_MASKED ? gemm.experts : 1;
  encoding.capacity = gemm.rows / encoding.experts;
  encoding.k = gemm.k;
  encoding.x = x, encoding.x_dtype = dtype;
  encoding.q = const_cast<void*>(gemm.a);
  encoding.q_pitch = gemm.a_pitch / format.activation_bytes();
  encoding.scale = static_cast<float*>(const_cast<void*>(gemm.a_scale.data));
  encoding.scale_expert_stride = gemm.a_scale.expert_stride;
  encoding.scale_row_stride = gemm.a_scale.row_stride;
  encoding.scale_block_stride = gemm.a_scale.block_stride;
  return encoding;
}

// Whether a weight-only GEMM can read these contiguous rows where they lie.
inline bool is_16_bit_operand(const void* x, qgemm_dtype dtype, int k) {
  return dtype != QGEMM_FP32 && (reinterpret_cast<uintptr_t>(x) | 2 * k) % QGEMM_ALIGNMENT == 0;
}

void encode_rows(const Encoding& encoding, void* stream);

}  // namespace qgemm
