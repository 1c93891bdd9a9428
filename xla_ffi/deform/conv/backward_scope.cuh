// The entry point of backward_scope.cu.
#pragma once

#include "deform/conv/params.h"

namespace jaxops::deform {

// d_kernel and d_kernel_offsets of a problem with a scope.
void scope_gradients(const Device& device, const ConvParams& problem,
                     const ConvGradients& gradients, Call& call);

}  // namespace jaxops::deform
