#pragma once

#include "deform/conv/params.h"

namespace jaxops::deform {

// d_kernel and d_kernel_offsets of a problem with a scope.
void scope_gradients(const Device& device, const Problem& problem, const Gradients& gradients,
                     Call& call);

}  // namespace jaxops::deform
