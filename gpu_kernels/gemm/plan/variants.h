// The compiled kernels of all formats.
#pragma once

#include "gemm/plan/plan.h"

namespace qgemm {

const Variants& variants_of(qgemm_format format);

// In the order of qgemm_variant_name.
const std::vector<const Variant*>& all_variants();

// Throws if there is none of this name.
const Variant& variant_named(const char* name);

}  // namespace qgemm
