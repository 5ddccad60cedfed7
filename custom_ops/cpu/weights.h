// Reading each format's packed bytes. docs/layouts.md describes them.
#pragma once

#include <array>

#include "qgemm.h"

namespace qgemm::cpu {

extern const std::array<float, 256> kE4m3Values;

inline float scale_at(const qgemm_scales& scales, int64_t expert, int64_t row, int64_t block) {
  return static_cast<const float*>(
      scales.data)[expert * scales.expert_stride + row * scales.row_stride +
                   block * scales.block_stride];
}

// Writes the weights of one channel for one block of 128 along K; those past K may be anything.
// Returns the scale that they have yet to be multiplied by, apart from the channel's.
float decode_block(const qgemm_matmul_args& args, int64_t expert, int64_t channel, int64_t block,
                   float* values);

// The scale of a whole channel, or 1 if the format scales blocks.
float channel_scale(const qgemm_matmul_args& args, int64_t expert, int64_t channel);

}  // namespace qgemm::cpu
