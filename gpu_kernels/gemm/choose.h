// Finds the plans that fit a problem, and ranks them by the cost model.
#pragma once

#include "gemm/plan.h"

namespace qgemm {

struct TimedPlan {
  Plan plan;        // its variant is null if nothing fits
  double estimate;  // in nanoseconds
};

// The fastest plan that agrees with `wish`, in clusters of at most `max_cluster` CTAs.
TimedPlan choose_plan(const Gemm& args, const qgemm_plan& wish, int multiprocessors,
                      int max_cluster = kMaxSplits);

// All that choose_plan weighs when nothing is wished, fastest first.
std::vector<TimedPlan> rank_plans(const Gemm& args, int multiprocessors);

}  // namespace qgemm
