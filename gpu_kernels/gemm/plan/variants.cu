#include <array>
#include <utility>

#include "formats/table.h"
#include "gemm/plan/variants.h"
#include "status.h"

namespace qgemm {
namespace {

// A format in the table that has no kernels is an error at link time.
template <int... kFormat>
constexpr auto lists_of(std::integer_sequence<int, kFormat...>) {
  return std::array{&compiled_variants<qgemm_format(kFormat)>...};
}

constexpr auto kLists = lists_of(std::make_integer_sequence<int, kFormatCount>{});

}  // namespace

const Variants& variants_of(qgemm_format format) { return kLists[format](); }

const std::vector<const Variant*>& all_variants() {
  static const std::vector<const Variant*> all = [] {
    std::vector<const Variant*> found;
    for (const auto list : kLists) {
      for (const Variant& variant : list()) found.push_back(&variant);
    }
    return found;
  }();
  return all;
}

const Variant& variant_named(const char* name) {
  for (const Variant* variant : all_variants()) {
    if (name && variant->name == name) return *variant;
  }
  throw std::invalid_argument("variant must be a name from qgemm_variant_name");
}

}  // namespace qgemm
