// Handlers report faults by throwing; the FFI boundary turns the exception into an XLA error.
#pragma once

#include <sstream>
#include <stdexcept>
#include <type_traits>

namespace jaxops {

// Refuses the call unless `condition` holds. The message is the concatenation of `parts`.
template <typename... Parts>
void require(bool condition, const Parts&... parts) {
  if (condition) return;
  std::ostringstream message;
  (message << ... << parts);
  throw std::invalid_argument(message.str());
}

// Returns `value`, and refuses the call unless it lies in [least, most].
template <typename T>
T bounded(const char* name, T value, std::common_type_t<T> least, std::common_type_t<T> most) {
  require(least <= value && value <= most, name, " must lie in [", least, ", ", most, "], got ",
          value);
  return value;
}

}  // namespace jaxops
