#include "cpu/groups.h"

#include <algorithm>

#include "errors.h"

namespace qgemm::cpu {
namespace {

std::vector<Group> spans(const qgemm_matmul_args& args) {
  std::vector<Group> groups;
  for (int64_t e = 0; e < args.experts; ++e) {
    const int64_t first = args.groups[e];
    const int64_t end =
        args.grouping == QGEMM_OFFSETS ? args.groups[e + 1] : first + args.span_sizes[3 * e + 1];
    require(0 <= first && first <= end && end <= args.rows, "offsets must not decrease, and must ",
            "lie within x's ", args.rows, " rows; expert ", e, " got rows ", first, " to ", end);
    if (first < end) groups.push_back({e, first, end - first});
  }
  std::sort(groups.begin(), groups.end(),
            [](const Group& a, const Group& b) { return a.first_row < b.first_row; });
  for (size_t i = 1; i < groups.size(); ++i) {
    const Group &before = groups[i - 1], &after = groups[i];
    require(before.first_row + before.rows <= after.first_row, "offsets must give a row to one ",
            "expert; row ", after.first_row, " got ", before.expert, " and ", after.expert);
  }
  return groups;
}

std::vector<Group> runs_of_equal_index(const qgemm_matmul_args& args) {
  std::vector<Group> groups;
  for (int64_t row = 0; row < args.rows; ++row) {
    const int32_t expert = args.groups[row];
    if (expert < 0 || expert >= args.experts) continue;
    if (row == 0 || args.groups[row - 1] != expert) groups.push_back({expert, row, 0});
    ++groups.back().rows;
  }
  return groups;
}

}  // namespace

std::vector<Group> masked_groups(const int32_t* counts, int64_t experts, int64_t capacity) {
  std::vector<Group> groups;
  for (int64_t e = 0; e < experts; ++e) {
    const int64_t rows = counts ? counts[e] : capacity;
    require(0 <= rows && rows <= capacity, "counts must be from 0 to the capacity, ", capacity,
            "; expert ", e, " got ", rows);
    groups.push_back({e, e * capacity, rows});
  }
  return groups;
}

std::vector<Group> list_groups(const qgemm_matmul_args& args) {
  switch (args.grouping) {
    case QGEMM_DENSE:
      return {{0, 0, args.rows}};
    case QGEMM_MASKED:
      return masked_groups(args.groups, args.experts, args.rows / args.experts);
    case QGEMM_ROW_INDEX:
      return runs_of_equal_index(args);
    default:
      return spans(args);
  }
}

}  // namespace qgemm::cpu
