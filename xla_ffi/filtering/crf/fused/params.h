// The fused CRF, for two classes with "row" normalisation. Only its last probabilities reach
// memory.
//
// With two classes, a voxel's state is one number: the *logit difference* d of the second class
// over the first. That class has the probability q = σ(d). From d = u, a mean-field iteration sets
//   d = u + c_0 + c_1 F_0(q) + c_2 F_1(q),   F_l(q) = filter_l(q) / filter_l(1),
// where filter 0 is the bilateral one and filter 1 the Gaussian. The denominator is the *mass*.
//
// A *step* is one pass over the voxels. It slices the tables of one iteration, updates d, and
// splats q into the tables of the next. So T iterations take T + 1 steps, with the blurs between
// them.
//
// The backward pass needs every iteration's tables. Where there is no room for them all at their
// capacity, each iteration saves its d, and saves its tables only if they turn out small. The
// backward pass splats a larger table again from that d.
#pragma once

#include "filtering/permutohedral/lattice.h"

namespace jaxops::filtering {

constexpr int kLattices = 2, kCoefficients = 3;  // bilateral, then Gaussian

// One step. A table has one *field* or two, each a row of `capacity` floats: the values, and then
// the masses.
struct StepParams {
  Lattice lattices[kLattices];  // not sorted, and tiled alike
  int iterations;
  int step;                     // this step slices iteration `step - 1`, if there is one
  Batched unary, coefficients;  // u and c
  Batched values[kLattices];    // the blurred q that this step slices
  Batched masses[kLattices];    // the blurred 1
  // A voxel that is too far for the lattice is its own only neighbour, so no table has its q. It
  // reads its d of the step before from here. If this is absent, the tables of all steps lie below
  // the masses, the first step's nearest, and it recomputes its d from them.
  Batched last_differences;
  Batched differences;                    // where this step stores its d, if anywhere
  bool stores_all_differences;            // or else only those of the voxels that are too far
  int skips_up_to[kLattices] = {-2, -2};  // an item with no more vertices in either is skipped
  bool softmax;    // whether the result is both probabilities, or else the last F
  Batched result;  // (points, 2), or backward its cotangent
  int fields;      // how many this step splats: none, or the values and perhaps the masses
  Batched targets[kLattices];  // zeroed tables for them

  // Backward, the steps go down.
  bool is_backward, with_features;
  Batched d_tables[kLattices];  // what the step before splatted, blurred in reverse
  Batched d_masses_so_far;      // (kLattices, points): the masses' cotangents so far
  Batched d_unary, d_colour;    // the second may be absent
  int parts;
  Batched sums;  // (parts, terms), zeroed: the gradients of c and of each lattice's scales

  float* segment_sums[kLattices];  // scratch on the CPU: two for each entry of each item

  JAXOPS_HD bool skips(int64_t item) const {
    return lattices[0].size(item) <= skips_up_to[0] && lattices[1].size(item) <= skips_up_to[1];
  }
};

// Calls body(axes, colours), as integral constants.
template <typename Body>
void dispatch_axes_and_colours(const StepParams& p, Body&& body) {
  const auto with_axes = [&](auto axes) {
    const int colours = p.lattices[0].cloud.colours;
    if (colours == 1) return body(axes, std::integral_constant<int, 1>{});
    if (colours == 2) return body(axes, std::integral_constant<int, 2>{});
    body(axes, std::integral_constant<int, 3>{});
  };
  if (p.lattices[1].cloud.dims == 2) return with_axes(std::integral_constant<int, 2>{});
  with_axes(std::integral_constant<int, 3>{});
}

// Not called without items.
void run_step(const Device& device, const StepParams& p);

}  // namespace jaxops::filtering
