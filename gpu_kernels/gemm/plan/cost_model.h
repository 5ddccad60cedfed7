// Estimates the time of a plan from what the host knows.
#pragma once

#include "gemm/plan/fitted_costs.h"
#include "gemm/plan/plan.h"

namespace qgemm {

// What the host can guess of the groups, whose true sizes are on the device.
struct Workload {
  double groups;        // that have any rows
  double rows, spread;  // of such a group: mean and standard deviation
  int most_rows;
};

Workload guess_workload(const Problem& problem);

// A cluster lies within one GPC, so large ones leave some SMs unused.
double usable_sms(const Variant& variant, int multiprocessors, int splits);

// In nanoseconds, less what every launch costs.
double estimate(const Problem& problem, const Workload& load, const Plan& plan,
                const qgemm_machine_cost& machine = kMachineCost);

}  // namespace qgemm
