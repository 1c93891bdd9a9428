// The fused CRF, with "row" normalisation. From z = u, a mean-field iteration sets
//   q = softmax(z),   F_l = filter_l(q) / filter_l(1),   z = u + (c_0 * F_0 + c_1 * F_1) @ M,
// where filter 0 is the bilateral one and filter 1 the Gaussian. The denominator is the *mass*.
//
// A *step* is one pass over the voxels. It slices the tables of one iteration, updates z, and
// splats q into the tables of the next. So T iterations take T + 1 steps, with the blurs between
// them. The handler runs them alike for any number of classes. What differs is a voxel's *state*,
// from which its splat follows, and so how a step's threads divide the work:
//
//   - multiclass/: The state is q, and a table's row has a value for each class. Those add up to
//     the mass. A group of lanes takes a voxel.
//   - binary/: With two classes, the state is one number: the *logit difference* d of the second
//     class over the first, whose probability is q = σ(d). The update reduces to
//       d = u + c_0 + c_1 F_0 + c_2 F_1.
//     A row has one value, so the masses are filtered too, once. A thread takes a voxel.
//
// The backward pass needs every iteration's tables. residuals.h says how they are saved.
#pragma once

#include "filtering/permutohedral/lattice.h"

namespace jaxops::filtering {

constexpr int kLattices = 2;  // bilateral, then Gaussian
constexpr int kStepPoints = kTilePoints<Dims<1>>;
constexpr int kBinaryCoefficients = 3;
constexpr int kPackClasses = 4, kMaxClasses = 128;  // a warp has a lane for each pack

// One step. A table has one *field* or two, each of `capacity` rows: the values, and for two
// classes the masses.
struct StepParams {
  Lattice lattices[kLattices];  // tiled alike, and sorted unless there are two classes
  int classes;
  int width;  // the floats of a row or a state: 1, or the classes padded to whole packs
  int iterations;
  int step;                   // this step slices iteration `step - 1`, if there is one
  Batched unary;              // u: (points), or (points, classes)
  Batched coefficients;       // c: (kBinaryCoefficients), or (kLattices, width)
  Batched compatibility;      // M: (width, width), transposed in the backward pass; may be absent
  Batched values[kLattices];  // the blurred q that this step slices
  Batched masses[kLattices];  // the blurred 1, for two classes
  // A voxel that is too far for the lattice is its own only neighbour, so no table has its q. It
  // reads its state of the step before from here. Two classes save no states beside whole tables
  // (residuals.h). From step 2 on this is then absent, and the voxel recomputes its d from the
  // earlier steps' tables.
  Batched last_states;
  Batched states;          // of this step: (state_rows, width), or absent
  bool stores_all_states;  // or else only those that the forward pass itself reads again
  bool is_repeat;          // whether the step only splats given states, to restore a table
  int skips_up_to[kLattices] = {-2, -2};  // an item with no more vertices in either is skipped
  bool softmax;    // whether the result is q. If not, it is z, or for two classes the last F.
  Batched result;  // (points, classes), or backward its cotangent
  int fields;      // how many this step splats: none, or the values and perhaps the masses
  Batched targets[kLattices];  // zeroed tables for them

  // Backward, the steps go down.
  bool is_backward, with_features;
  Batched d_tables[kLattices];  // what the step before splatted, blurred in reverse
  Batched carried;              // (kLattices, state_rows, width): what a voxel leaves for the next
  Batched d_unary, d_colour;    // the second may be absent
  // (state_rows, width), or absent: this step's factors of the gradient of M
  Batched messages, d_logits;
  int parts;
  Batched sums;  // (parts, terms), zeroed: the gradients of c and of each lattice's scales

  float* segment_sums[kLattices];  // CPU scratch for two classes: two for each entry of each item

  JAXOPS_HD bool is_binary() const { return classes == 2; }
  // The values, and the masses if they are a field of their own.
  int all_fields() const { return is_binary() ? 2 : 1; }
  // Logit differences are stored by voxel, and probabilities by tile and place.
  JAXOPS_HD int state_rows() const {
    const Tiling& tiling = lattices[0].cloud.tiling;
    return is_binary() ? tiling.points : tiling.tiles * kStepPoints;
  }
  JAXOPS_HD int coefficient_count() const {
    return is_binary() ? kBinaryCoefficients : kLattices * width;
  }
  JAXOPS_HD int terms() const {
    return coefficient_count() + lattices[0].cloud.dims + lattices[1].cloud.dims;
  }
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

// Neither is called without items.
void run_binary_step(const Device& device, const StepParams& p);
void run_multiclass_step(const Device& device, const StepParams& p);

}  // namespace jaxops::filtering
