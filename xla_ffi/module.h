// What each of the two extension modules shows to Python.
#pragma once

#include <nanobind/nanobind.h>

#include "core/ffi/handler.h"
#include "probes/probes.h"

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
#ifdef JAXOPS_PROBES
  module.def("kernels", [] {
    nanobind::dict launched;
    for (const auto& [name, was] : probes::kernels()) launched[name.c_str()] = was;
    return launched;
  });
#endif
}

}  // namespace jaxops
