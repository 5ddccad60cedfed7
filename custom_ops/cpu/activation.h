// The experts' gated activations, in float32. qgemm_moe.h has the formulas.
#pragma once

#include <cmath>

#include "qgemm_moe.h"

namespace qgemm::cpu {

// For parallel_for: most of it is the exponential.
constexpr int64_t kCyclesPerActivation = 20;

inline float activate(qgemm_activation activation, float limit, float gate, float up) {
  // A NaN fails every comparison, and so stays a NaN.
  if (limit > 0 && gate > limit) gate = limit;
  if (limit > 0 && std::fabs(up) > limit) up = std::copysign(limit, up);

  const auto gate_times_sigmoid = [&](float value) { return gate / (1 + std::exp(-value)); };
  if (activation == QGEMM_SWIGLU) return gate_times_sigmoid(gate) * up;
  if (activation == QGEMM_SWIGLU_OAI) return gate_times_sigmoid(1.702f * gate) * (up + 1);
  // (1 + tanh(v)) / 2 is sigmoid(2 v), which does not cancel to zero for a negative gate.
  constexpr float kSqrtTwoOverPi = 0.7978845608f;
  return gate_times_sigmoid(2 * kSqrtTwoOverPi * (gate + 0.044715f * gate * gate * gate)) * up;
}

}  // namespace qgemm::cpu
