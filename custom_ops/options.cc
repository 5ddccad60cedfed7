#include "options.h"

#include <locale.h>

#include <algorithm>
#include <cerrno>
#include <charconv>
#include <cstdlib>
#include <string>

#include "errors.h"

namespace qgemm::ops {
namespace {

void parse(std::string_view word, std::string_view, std::string_view* value) { *value = word; }

void parse(std::string_view word, std::string_view key, int32_t* value) {
  const auto [end, error] = std::from_chars(word.begin(), word.end(), *value);
  require(error == std::errc() && end == word.end(), key, " must be a 32-bit integer, got '", word,
          "'");
}

// std::from_chars reads floats only from GCC 11, and plain strtof obeys the user's decimal comma.
void parse(std::string_view word, std::string_view key, float* value) {
  static const locale_t plain = newlocale(LC_ALL_MASK, "C", nullptr);
  const std::string terminated(word);
  char* end;
  errno = 0;
  *value = strtof_l(terminated.c_str(), &end, plain);
  require(errno == 0 && !word.empty() && end == terminated.c_str() + word.size(), key,
          " must be a number that float32 can hold, got '", word, "'");
}

void parse(std::string_view, std::string_view, Option::Ignored) {}

}  // namespace

void Option::set(std::string_view word) const {
  std::visit([&](auto to) { parse(word, key, to); }, value);
}

std::string_view take_word(std::string_view& text) {
  const std::string_view word = text.substr(0, text.find(' '));
  text.remove_prefix(std::min(word.size() + 1, text.size()));
  return word;
}

void read_named(std::string_view text, std::initializer_list<Option> options) {
  const Option *const first = options.begin(), *const last = options.end(), *previous = first;
  const auto bit = [&](const Option* option) { return uint64_t{1} << (option - first); };
  uint64_t given = 0;
  while (!text.empty()) {
    const std::string_view word = take_word(text), key = word.substr(0, word.find('='));
    require(key.size() < word.size(), "options must be key=value words, got '", word, "'");
    const auto has_key = [&](const Option& option) { return option.key == key; };
    const Option* option = std::find_if(previous, last, has_key);
    if (option == last) option = std::find_if(first, last, has_key);
    require(option != last, "options has the key '", key,
            "', which this version of paddle-qgemm does not know; a later one may have written it");
    require(!(given & bit(option)), "options has the key '", key, "' twice");
    given |= bit(previous = option);
    option->set(word.substr(key.size() + 1));
  }
  for (const Option& option : options) {
    require(!option.required || given & bit(&option), "options needs the key '", option.key, "'");
  }
}

}  // namespace qgemm::ops
