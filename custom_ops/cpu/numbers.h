// Conversions between float and the narrow types, rounding to nearest even as the GPU does.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>

#include "qgemm.h"

namespace qgemm::cpu {

inline uint32_t bits_of(float value) {
  uint32_t bits;
  std::memcpy(&bits, &value, sizeof bits);
  return bits;
}

inline float from_bits(uint32_t bits) {
  float value;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

// The bits of a non-negative number in a type with fewer exponent and mantissa bits than float.
template <int kMantissa, int kBias>
struct Magnitude {
  static constexpr int kDropped = 23 - kMantissa;
  static constexpr uint32_t kRebias = (127 - kBias) << kMantissa;
  // The last bit of this float is worth one subnormal step, so adding it does the rounding.
  static constexpr uint32_t kSubnormalAnchor = (127 + 1 - kBias + kDropped) << 23;

  static uint32_t encode(float value) {
    const uint32_t bits = bits_of(value);
    const uint32_t rounded = bits + (1 << (kDropped - 1)) - 1 + (bits >> kDropped & 1);
    const uint32_t subnormal = bits_of(value + from_bits(kSubnormalAnchor)) - kSubnormalAnchor;
    return subnormal <= (1 << kMantissa) ? subnormal : (rounded >> kDropped) - kRebias;
  }

  static float decode(uint32_t code) {
    const float subnormal = from_bits(kSubnormalAnchor + code) - from_bits(kSubnormalAnchor);
    return code < (1 << kMantissa) ? subnormal : from_bits((code + kRebias) << kDropped);
  }
};

// Saturates at 448.
inline uint8_t to_e4m3(float value) {
  const uint32_t code = Magnitude<3, 7>::encode(std::min(std::fabs(value), 448.0f));
  return std::isnan(value) ? 0x7F : code | (bits_of(value) >> 24 & 0x80);
}

inline float from_e4m3(uint8_t code) {
  const float magnitude = (code & 0x7F) == 0x7F ? NAN : Magnitude<3, 7>::decode(code & 0x7F);
  return from_bits(bits_of(magnitude) | uint32_t(code & 0x80) << 24);
}

// Overflows to infinity, whose code is that of 65536.
inline uint16_t to_fp16(float value) {
  const uint32_t code = Magnitude<10, 15>::encode(std::min(std::fabs(value), 65536.0f));
  return std::isnan(value) ? 0x7FFF : code | (bits_of(value) >> 16 & 0x8000);
}

inline float from_fp16(uint16_t code) {
  const uint32_t rest = code & 0x7FFF;
  const float special = rest == 0x7C00 ? INFINITY : NAN;
  const float magnitude = rest >= 0x7C00 ? special : Magnitude<10, 15>::decode(rest);
  return from_bits(bits_of(magnitude) | uint32_t(code & 0x8000) << 16);
}

inline uint16_t to_bf16(float value) {
  const uint32_t bits = bits_of(value);
  return std::isnan(value) ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

inline float from_bf16(uint16_t code) { return from_bits(uint32_t(code) << 16); }

inline float load_float(const void* data, qgemm_dtype dtype, int64_t index) {
  if (dtype == QGEMM_FP32) return static_cast<const float*>(data)[index];
  const uint16_t code = static_cast<const uint16_t*>(data)[index];
  return dtype == QGEMM_BF16 ? from_bf16(code) : from_fp16(code);
}

inline void store_float(void* data, qgemm_dtype dtype, int64_t index, float value) {
  if (dtype == QGEMM_FP32) {
    static_cast<float*>(data)[index] = value;
  } else {
    static_cast<uint16_t*>(data)[index] = dtype == QGEMM_BF16 ? to_bf16(value) : to_fp16(value);
  }
}

}  // namespace qgemm::cpu
