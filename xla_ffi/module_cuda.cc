#include "module.h"

NB_MODULE(cuda, module) {
  jaxops::define_module(module);
  module.attr("architectures") = JAXOPS_ARCHITECTURES;
  module.attr("imitates") = JAXOPS_IMITATE;
}
