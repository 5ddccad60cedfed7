// How an operator fails. PD_CHECK would reach Python as an OSError; these keep their meaning.
#pragma once

#include <sstream>
#include <string>

namespace qgemm {

enum class Error { kValue, kType, kRuntime };

[[noreturn]] void raise(Error error, const std::string& message);

template <class... Parts>
[[noreturn]] void fail(Error error, const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  raise(error, message.str());
}

// The parts are formatted only on failure.
template <class... Parts>
void require(bool condition, const Parts&... parts) {
  if (!condition) fail(Error::kValue, parts...);
}

}  // namespace qgemm
