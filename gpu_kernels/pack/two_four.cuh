// 2:4 patterns. A quad is four neighbours along K; its pattern has bit i set if it keeps the ith.
#pragma once

namespace qgemm::pack {

// The two largest magnitudes; of equal ones, the earlier.
__device__ inline unsigned largest_two(const float (&quad)[4]) {
  unsigned pattern = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    int beaten_by = 0;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      beaten_by += j < i ? fabsf(quad[j]) >= fabsf(quad[i]) : fabsf(quad[j]) > fabsf(quad[i]);
    }
    pattern |= (beaten_by < 2) << i;
  }
  return pattern;
}

__device__ inline bool is_crowded(unsigned pattern) { return __popc(pattern) > 2; }

struct KeptPair {
  int first, second;

  // What sparse wgmma reads.
  __device__ unsigned nibble() const { return first + 4 * second; }
};

// A pattern of fewer than two is filled up from the quad's end. That gives the lowest of
// FastDeploy's codes that covers it.
__device__ inline KeptPair covering_pair(unsigned pattern) {
  if (__popc(pattern) < 2) pattern |= 0b1000;
  if (__popc(pattern) < 2) pattern |= 0b0100;
  return {__ffs(pattern) - 1, 31 - __clz(pattern)};
}

}  // namespace qgemm::pack
