#include "module.h"

NB_MODULE(cuda, module) {
  jaxops::define_module(module);
  module.attr("architectures") = JAXOPS_ARCHITECTURES;
}
