// The cost model's constants. They rank plans, and none is a measurement by itself.
#pragma once

#include <map>
#include <string>

#include "qgemm_tuning.h"

namespace qgemm {

extern const qgemm_machine_cost kMachineCost;

// By the name of the first variant that has them. Others of the same tile share its costs.
const std::map<std::string, qgemm_variant_cost>& variant_costs();

}  // namespace qgemm
