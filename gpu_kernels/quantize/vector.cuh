// Eight neighbours in a row: what a thread of a memory-bound kernel moves at a time.
//
// kAligned promises that rows start on a vector's edge and hold whole vectors. Without it, any
// length and any element-aligned pointer will do.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

#include "qgemm.h"
#include "status.h"

namespace qgemm {

constexpr int kVectorWidth = 8;

template <class T>
struct Vector {
  using Access = std::conditional_t<sizeof(T) == 1, uint2, uint4>;
  static constexpr int kAccesses = kVectorWidth * sizeof(T) / sizeof(Access);

  // Packed, so that narrow values take no more registers than they need until they are used.
  uint32_t words[kVectorWidth * sizeof(T) / 4];

  __device__ T get(int i) const {
    T value;
    memcpy(&value, reinterpret_cast<const char*>(words) + i * sizeof(T), sizeof(T));
    return value;
  }

  __device__ void set(int i, T value) {
    memcpy(reinterpret_cast<char*>(words) + i * sizeof(T), &value, sizeof(T));
  }

  __device__ float operator[](int i) const {
    if constexpr (std::is_same_v<T, nv_bfloat16>) {
      return __uint_as_float(i % 2 ? words[i / 2] & 0xffff0000 : words[i / 2] << 16);
    } else {
      return static_cast<float>(get(i));
    }
  }

  template <class To>
  __device__ Vector<To> rounded() const {
    if constexpr (std::is_same_v<To, T>) {
      return *this;
    } else {
      Vector<To> result;
#pragma unroll
      for (int i = 0; i < kVectorWidth; ++i) result.set(i, To((*this)[i]));
      return result;
    }
  }

  // Columns from `length` on are not touched, and read as zero.
  template <bool kAligned>
  __device__ static Vector load(const T* row, unsigned column, unsigned length) {
    Vector vector = {};
    if constexpr (kAligned) {
      Access accesses[kAccesses] = {};
#pragma unroll
      for (int i = 0; i < kAccesses; ++i) {
        if (column < length) accesses[i] = reinterpret_cast<const Access*>(row + column)[i];
      }
      memcpy(vector.words, accesses, sizeof(accesses));
    } else {
#pragma unroll
      for (int i = 0; i < kVectorWidth; ++i) {
        if (i < int(length - column)) vector.set(i, (row + column)[i]);
      }
    }
    return vector;
  }

  template <bool kAligned>
  __device__ void store(T* row, unsigned column, unsigned length) const {
    if constexpr (kAligned) {
      Access accesses[kAccesses];
      memcpy(accesses, words, sizeof(accesses));
#pragma unroll
      for (int i = 0; i < kAccesses; ++i) {
        if (column < length) reinterpret_cast<Access*>(row + column)[i] = accesses[i];
      }
    } else {
#pragma unroll
      for (int i = 0; i < kVectorWidth; ++i) {
        if (i < int(length - column)) (row + column)[i] = get(i);
      }
    }
  }

  static bool aligned(const void* rows, int64_t length) {
    return reinterpret_cast<uintptr_t>(rows) % sizeof(Access) == 0 && length % kVectorWidth == 0;
  }
};

// Calls `body` with a value of the type that `dtype` names.
template <class Body>
void with_dtype(qgemm_dtype dtype, Body body) {
  if (dtype == QGEMM_BF16) return body(nv_bfloat16{});
  if (dtype == QGEMM_FP16) return body(half{});
  require(dtype == QGEMM_FP32, "a dtype must be QGEMM_BF16, QGEMM_FP16 or QGEMM_FP32");
  body(float{});
}

}  // namespace qgemm
