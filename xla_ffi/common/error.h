// Handlers report faults by throwing; the FFI boundary turns the exception into an XLA error.
#pragma once

#include <sstream>
#include <stdexcept>

namespace jaxops {

// Refuses the call unless `condition` holds. The message is the concatenation of `parts`.
template <typename... Parts>
void require(bool condition, const Parts&... parts) {
  if (condition) return;
  std::ostringstream message;
  (message << ... << parts);
  throw std::invalid_argument(message.str());
}

}  // namespace jaxops
