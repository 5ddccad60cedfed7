// The operators' attributes as earlier releases saved them.
#pragma once

#include "errors.h"
#include "options.h"

namespace qgemm::ops {

// 0.2.0 wrote promote=0 or nothing unless asked, so no saved value says that a fast sum is wanted.
constexpr Option kSavedPromote = {"promote", Option::Ignored{}};

// 0.1.0 wrote the values alone, of the GEMM's first options. A word may be empty.
constexpr int kPositionalOptions = 11;

inline void read_positional(std::string_view text, const Option* options) {
  for (int i = 0; i < kPositionalOptions; ++i) options[i].set(take_word(text));
  require(text.empty(), "options has more words than this version of paddle-qgemm knows");
}

}  // namespace qgemm::ops
