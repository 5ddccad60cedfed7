// A team is the threads that share a row: threadIdx.x counts within it, threadIdx.y counts teams.
// It is made of half warps, each of which covers one 1x128 block with a vector a thread.
#pragma once

#include <algorithm>

#include "launch.cuh"
#include "quantize/e4m3.cuh"

namespace qgemm {

constexpr int kHalfWarp = 16;
constexpr int kMaxTeam = 1024, kUsualBlock = 256;

// Teams just large enough to hold a row in registers, at `held` vectors a thread.
inline LaunchShape team_shape(int rows, int length, int held, int block = kUsualBlock) {
  const int needed = (length + held * kVectorWidth - 1) / (held * kVectorWidth);
  const int team = needed <= kHalfWarp ? kHalfWarp : std::min((needed + 31) / 32 * 32, kMaxTeam);
  const int teams = std::max(block / team, 1);
  return {dim3(std::max((rows + teams - 1) / teams, 1)), dim3(team, teams)};
}

__device__ inline int thread_in_block() { return threadIdx.y * blockDim.x + threadIdx.x; }

__device__ inline Magnitude half_warp_max(Magnitude value) {
#pragma unroll
  for (int distance = kHalfWarp / 2; distance > 0; distance /= 2) {
    value = max(value, __shfl_xor_sync(~0u, value, distance));
  }
  return value;
}

// The maximum over `count` threads from `first`. The whole block calls it, with a barrier
// between one call and the next.
__device__ inline Magnitude max_among(int first, int count, Magnitude value) {
  __shared__ Magnitude partial[kMaxTeam / kHalfWarp];
  const int lane = threadIdx.x % kHalfWarp;
  value = half_warp_max(value);
  if (lane == 0) partial[thread_in_block() / kHalfWarp] = value;
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kMaxTeam; i += kHalfWarp * kHalfWarp) {
    const int thread = i + lane * kHalfWarp;
    if (thread < count) value = max(value, partial[unsigned(first + thread) / kHalfWarp]);
  }
  return half_warp_max(value);
}

__device__ inline Magnitude team_max(Magnitude value) {
  return max_among(threadIdx.y * blockDim.x, blockDim.x, value);
}

__device__ inline Magnitude block_max(Magnitude value) {
  return max_among(0, blockDim.x * blockDim.y, value);
}

// A thread's share of as much of a row as its team can hold.
template <class Row>
struct Piece {
  unsigned start;
  Vector<typename Row::Value> vectors[Row::kHeld];

  __device__ static unsigned length() { return Row::kHeld * blockDim.x * kVectorWidth; }

  __device__ unsigned column(int i) const {
    return start + (i * blockDim.x + threadIdx.x) * kVectorWidth;
  }

  // All loads are issued before the first is used.
  __device__ void read(const Row& row, unsigned first_column) {
    start = first_column;
    decltype(row.load(0)) loaded[Row::kHeld];
#pragma unroll
    for (int i = 0; i < Row::kHeld; ++i) loaded[i] = row.load(column(i));
#pragma unroll
    for (int i = 0; i < Row::kHeld; ++i) vectors[i] = loaded[i];
  }

  __device__ Magnitude amax() const {
    Magnitude result = 0;
#pragma unroll
    for (const auto& vector : vectors) result = max(result, amax_of(vector));
    return result;
  }
};

}  // namespace qgemm
