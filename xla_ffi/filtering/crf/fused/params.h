// The CRF of two classes with "row" normalisation, of whose probabilities only the last are stored.
//
// A voxel is one number: the second class's lead d over the first, whose probability is q = σ(d).
// From d = u, an iteration sets d = u + c_0 + c_1 F_0(q) + c_2 F_1(q), where F are the two filters.
// A *sweep* goes over the voxels once: it slices one iteration's tables and splats the next's.
//
// The backward pass needs every iteration's tables. Where there is no room for them all at their
// capacity, each iteration saves its d, and its tables only if they turn out small. The backward
// pass splats a larger one again from that d.
#pragma once

#include "filtering/permutohedral/lattice.h"

namespace jaxops::filtering {

constexpr int kLattices = 2, kCoefficients = 3;  // bilateral, then Gaussian

// Tables have a row of `capacity` floats for each field.
struct Sweep {
  Lattice lattices[kLattices];  // not sorted, and tiled alike
  int iterations;
  int step;                     // this sweep slices iteration `step - 1`, if there is one
  Batched unary, coefficients;  // u and c
  Batched values[kLattices];    // the blurred q that this sweep slices
  Batched masses[kLattices];    // the blurred 1
  // A voxel that is too far reads its d of the step before here. If that is absent, the tables of
  // all steps lie below the masses, the first step's nearest, and it works its d out from them.
  Batched last_leads;
  Batched leads;                          // where this sweep stores its d, if anywhere
  bool stores_all_leads;                  // or else only those of the voxels that are too far
  int skips_up_to[kLattices] = {-2, -2};  // an item with no more vertices in either is skipped
  bool softmax;                // whether the result is both probabilities, or else the last F
  Batched result;              // (points, 2), or backward its cotangent
  int fields;                  // how many this sweep splats: none, or a value and perhaps a mass
  Batched targets[kLattices];  // zeroed tables for them

  // Backward, the steps go down.
  bool is_backward, with_features;
  Batched d_tables[kLattices];  // the fields of the sweep before, blurred in reverse
  Batched carried;              // (kLattices, points): the masses' cotangents so far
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
void dispatch_scene(const Sweep& p, Body&& body) {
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
void sweep(const Device& device, const Sweep& p);

}  // namespace jaxops::filtering
