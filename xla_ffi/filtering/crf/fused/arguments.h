// Reads the operands and attributes that the fused CRF's two targets share, and checks them.
#pragma once

#include "filtering/crf/fused/params.h"

namespace jaxops::filtering {

// Both targets begin with the two lattices, the unary term and the coefficients, and go on with
// `others`.
Call::Names crf_operand_names(std::initializer_list<std::string_view> others);

// Everything that is the same in all steps. `by_class` is the result or its cotangent, whose shape
// gives the number of classes.
StepParams read_step_params(Call& call, const Buffer& by_class);

// Adds the backward target's results, and so makes the steps backward ones.
void read_gradients(const Call& call, StepParams& p);

}  // namespace jaxops::filtering
