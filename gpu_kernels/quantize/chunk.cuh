// Eight neighbours in a row: what a thread of a memory-bound kernel moves at a time.
//
// kAligned promises that rows start on a vector's edge and hold whole chunks. Without it, any
// length and any element-aligned pointer will do.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

#include "qgemm.h"
#include "status.h"

namespace qgemm {

constexpr int kChunk = 8;

template <class T>
struct Chunk {
  using Vector = std::conditional_t<sizeof(T) == 1, uint2, uint4>;
  static constexpr int kVectors = kChunk * sizeof(T) / sizeof(Vector);

  // Packed, so that narrow values take no more registers than they need until they are used.
  uint32_t words[kChunk * sizeof(T) / 4];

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

  // Columns from `length` on are not touched, and read as zero.
  template <bool kAligned>
  __device__ static Chunk load(const T* row, unsigned column, unsigned length) {
    Chunk chunk = {};
    if constexpr (kAligned) {
      Vector vectors[kVectors] = {};
#pragma unroll
      for (int i = 0; i < kVectors; ++i) {
        if (column < length) vectors[i] = reinterpret_cast<const Vector*>(row + column)[i];
      }
      memcpy(chunk.words, vectors, sizeof(vectors));
    } else {
#pragma unroll
      for (int i = 0; i < kChunk; ++i) {
        if (i < int(length - column)) chunk.set(i, (row + column)[i]);
      }
    }
    return chunk;
  }

  template <bool kAligned>
  __device__ void store(T* row, unsigned column, unsigned length) const {
    if constexpr (kAligned) {
      Vector vectors[kVectors];
      memcpy(vectors, words, sizeof(vectors));
#pragma unroll
      for (int i = 0; i < kVectors; ++i) {
        if (column < length) reinterpret_cast<Vector*>(row + column)[i] = vectors[i];
      }
    } else {
#pragma unroll
      for (int i = 0; i < kChunk; ++i) {
        if (i < int(length - column)) (row + column)[i] = get(i);
      }
    }
  }

  static bool aligned(const void* rows, int64_t length) {
    return reinterpret_cast<uintptr_t>(rows) % sizeof(Vector) == 0 && length % kChunk == 0;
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
