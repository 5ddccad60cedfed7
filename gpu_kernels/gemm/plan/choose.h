// Finds the plans that fit a problem, and ranks them by the cost model.
#pragma once

#include "gemm/plan/plan.h"

namespace qgemm {

struct TimedPlan {
  Plan plan;        // its variant is null if nothing fits
  double estimate;  // in nanoseconds
};

// The fastest plan that agrees with the variant, spacing and splits of `wish`.
TimedPlan choose_plan(const Problem& problem, const qgemm_plan& wish = {});

// All that choose_plan weighs when nothing is wished, fastest first.
std::vector<TimedPlan> rank_plans(const Problem& problem);

}  // namespace qgemm
