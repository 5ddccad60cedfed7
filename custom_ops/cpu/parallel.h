// Spreading CPU work over cores and vector lanes.
#pragma once

#include <sched.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <future>
#include <vector>

// Compiles a function for newer x86 processors too; the loader picks the best that can run.
#ifdef __x86_64__
#define QGEMM_ALSO_FOR(extension) __attribute__((target_clones(extension, "default")))
#else
#define QGEMM_ALSO_FOR(extension)
#endif

namespace qgemm::cpu {

inline int usable_cores() {
  cpu_set_t cores;
  return sched_getaffinity(0, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores) : 1;
}

// Calls body(0) to body(count - 1), each of which takes about `cost` processor cycles. Threads are
// started for the call, so none outlives it or is lost in a fork.
template <class Body>
void parallel_for(int64_t count, int64_t cost, const Body& body) {
  constexpr int64_t kCyclesWorthAThread = 1 << 19;
  const int64_t batch = std::max<int64_t>(1, kCyclesWorthAThread / std::max<int64_t>(1, cost));
  const int64_t threads = count < 2 * batch ? 1 : std::min<int64_t>(count / batch, usable_cores());

  std::atomic<int64_t> next = 0;
  const auto work = [&] {
    for (int64_t first; (first = next.fetch_add(batch)) < count;) {
      for (int64_t i = first; i < std::min(first + batch, count); ++i) body(i);
    }
  };
  std::vector<std::future<void>> helpers;
  for (int64_t i = 1; i < threads; ++i) helpers.push_back(std::async(std::launch::async, work));
  work();
  for (auto& helper : helpers) helper.get();
}

}  // namespace qgemm::cpu
