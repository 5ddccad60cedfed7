// Reads a text one word at a time.
#pragma once

#include <algorithm>
#include <charconv>
#include <cstdint>
#include <string_view>

#include "errors.h"

namespace qgemm::ops {

class Words {
 public:
  explicit Words(std::string_view text) : rest_(text) {}

  bool empty() const { return rest_.empty(); }

  // A word may be empty, as are all past the last.
  std::string_view next() {
    const std::string_view word = rest_.substr(0, rest_.find(' '));
    rest_.remove_prefix(std::min(word.size() + 1, rest_.size()));
    return word;
  }

  int32_t next_integer(const char* name) {
    const std::string_view word = next();
    int32_t value;
    const auto [end, error] = std::from_chars(word.begin(), word.end(), value);
    require(error == std::errc() && end == word.end(), name, " must be a 32-bit integer, got '",
            word, "'");
    return value;
  }

 private:
  std::string_view rest_;
};

}  // namespace qgemm::ops
