// The list of a module's FFI targets. Each family adds its own with JAXOPS_TARGET.
#pragma once

#include <vector>

#include "core/ffi/call.h"
#include "core/ffi/device.h"

struct XLA_FFI_CallFrame;
struct XLA_FFI_Error;

namespace jaxops {

using Handler = void(const Device&, Call&);

struct Target {
  const char* name;
  XLA_FFI_Error* (*entry)(XLA_FFI_CallFrame*);
};

std::vector<Target>& targets();

// A handler, wrapped in the decoding of a call frame and the translation of exceptions. It serves
// the FFI's execute stage, and on a GPU also its initialize stage, which loads the kernels.
struct BoundHandler;
const BoundHandler* bind(const char* name, Handler* handler);
XLA_FFI_Error* invoke(const BoundHandler* bound, XLA_FFI_CallFrame* frame);

// `kLine` gives each name of a handler an entry point of its own.
template <Handler* handler, int kLine>
bool add_target(const char* name) {
  static const BoundHandler* const bound = bind(name, handler);
  targets().push_back({name, [](XLA_FFI_CallFrame* frame) { return invoke(bound, frame); }});
  return true;
}

#define JAXOPS_JOIN_(a, b) a##b
#define JAXOPS_JOIN(a, b) JAXOPS_JOIN_(a, b)

// Exported programs store the name: a released target keeps its meaning, and a changed one gets a
// new version. One handler may serve several versions.
#define JAXOPS_TARGET(name, handler)                                 \
  [[maybe_unused]] static const bool JAXOPS_JOIN(added_, __LINE__) = \
      ::jaxops::add_target<handler, __LINE__>(name)

}  // namespace jaxops
