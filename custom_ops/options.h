// An operator's one attribute: `key=value` words, as in "format=fp8 n=4096 k=512".
//
// A saved model holds the attribute, and Paddle cannot add a second one to an operator that has
// been saved. A new key with a default leaves old models as they were. One text is also cheaper to
// pass from Python than a dozen attributes.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <string_view>
#include <variant>

namespace qgemm::ops {

struct Option {
  static constexpr bool kRequired = true;
  struct Ignored {};

  std::string_view key;
  // It holds the default beforehand. A text points into the attribute.
  std::variant<std::string_view*, int32_t*, float*, Ignored> value;
  bool required = false;

  void set(std::string_view word) const;
};

// Refuses an unknown, repeated or missing key. Words in the order of `options` are found fastest.
void read_named(std::string_view text, std::initializer_list<Option> options);

// Cuts the first word off. A word may be empty, as are all past the last.
std::string_view take_word(std::string_view& text);

}  // namespace qgemm::ops
