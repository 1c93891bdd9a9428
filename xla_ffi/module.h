// What each of the two extension modules shows to Python.
#pragma once

#include <nanobind/nanobind.h>

#include "common/handler.h"

namespace jaxops {

inline void define_module(nanobind::module_& module) {
  module.attr("jaxlib_version") = JAXOPS_JAXLIB_VERSION;
  module.def("handlers", [] {
    nanobind::dict capsules;
    for (const Target& target : targets()) {
      capsules[target.name] = nanobind::capsule(reinterpret_cast<void*>(target.entry));
    }
    return capsules;
  });
}

}  // namespace jaxops
