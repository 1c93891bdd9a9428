#include "module.h"

NB_MODULE(cuda, module) { jaxops::define_module(module); }
