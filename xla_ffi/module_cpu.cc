#include "module.h"

NB_MODULE(cpu, module) { jaxops::define_module(module); }
