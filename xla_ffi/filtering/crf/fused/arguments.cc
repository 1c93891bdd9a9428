#include "filtering/crf/fused/arguments.h"

#include "filtering/checks.h"
#include "filtering/permutohedral/arguments.h"

namespace jaxops::filtering {
namespace {

constexpr int kMaxIterations = 1 << 10;

// The result, or its cotangent.
Batched read_classes(const StepParams& p, const Buffer& buffer) {
  return aligned(buffer.view(DType::kFloat32, {p.lattices[0].cloud.tiling.points, p.classes}));
}

// The unary term, or its gradient.
Batched read_unary(const StepParams& p, const Buffer& buffer) {
  if (!p.is_binary()) return read_classes(p, buffer);
  return buffer.view(DType::kFloat32, {p.lattices[0].cloud.tiling.points});
}

void read_lattices(const Call& call, StepParams& p) {
  const LatticeForm form = p.is_binary() ? LatticeForm::kUnsorted : LatticeForm::kSorted;
  p.lattices[0] = read_lattice(call, form);
  p.lattices[1] = read_lattice(call, form, "gaussian_");
  const Cloud &bilateral = p.lattices[0].cloud, &gaussian = p.lattices[1].cloud;
  require(bilateral.scales.dtype == DType::kFloat32 && gaussian.scales.dtype == DType::kFloat32,
          "expected float32 scales");
  require(gaussian.dims >= 2 && gaussian.colours == 0 && bilateral.first_colour == gaussian.dims,
          "expected two or three axes, before any colours");
  positive("the number of colours", bilateral.colours, 3);
}

// The coefficients c and the compatibility M.
void read_couplings(const Call& call, StepParams& p) {
  const Buffer coefficients = call.operand("coefficients"), matrix = call.operand("compatibility");
  if (p.is_binary()) {
    require(!matrix, "the coefficients of two classes include their compatibility");
    p.coefficients = coefficients.view(DType::kFloat32, {kBinaryCoefficients});
    return;
  }
  p.coefficients = aligned(coefficients.view(DType::kFloat32, {kLattices, p.width}));
  p.compatibility = aligned(matrix.optional_view(DType::kFloat32, {p.width, p.width}));
}

}  // namespace

Call::Names crf_operand_names(std::initializer_list<std::string_view> others) {
  Call::Names names{"colours",
                    "scales",
                    "order",
                    "starts",
                    "vertices",
                    "neighbours",
                    "counts",
                    "gaussian_colours",
                    "gaussian_scales",
                    "gaussian_order",
                    "gaussian_starts",
                    "gaussian_vertices",
                    "gaussian_neighbours",
                    "gaussian_counts",
                    "unary",
                    "coefficients"};
  for (std::string_view name : others) names.push_back(name);
  return names;
}

StepParams read_step_params(Call& call, const Buffer& by_class) {
  StepParams p{};
  p.classes = bounded("the number of classes", by_class.item_shape(2)[1], 2, kMaxClasses);
  p.width = p.is_binary() ? 1 : round_up(p.classes, kPackClasses);
  read_lattices(call, p);
  p.iterations = call.attribute("iterations", 1, kMaxIterations);
  p.softmax = call.attribute("softmax", 0, 1);
  const int most_rows = std::max({p.state_rows(), p.lattices[0].capacity, p.lattices[1].capacity});
  positive("the elements of a table or of the states", int64_t{most_rows} * p.width, INT32_MAX);
  p.unary = read_unary(p, call.operand("unary"));
  p.result = read_classes(p, by_class);
  read_couplings(call, p);
#ifndef JAXOPS_CUDA_MODULE
  for (int l = 0; l < kLattices && p.is_binary(); ++l) {
    const Lattice& lattice = p.lattices[l];
    p.segment_sums[l] = call.scratch<float>(
        "segment_sums", product({call.items(), lattice.cloud.tiling.tiles, lattice.entries, 2}));
  }
#endif
  return p;
}

void read_gradients(const Call& call, StepParams& p) {
  const Cloud& cloud = p.lattices[0].cloud;
  const Buffer sums = call.result("sums"), d_colours = call.result("d_colours");
  p.is_backward = true;
  p.d_unary = read_unary(p, call.result("d_unary"));
  p.parts = positive("the number of parts", sums.item_shape(2)[0], cloud.tiling.tiles);
  require(p.is_binary() || p.parts == cloud.tiling.tiles, "expected a part for each tile");
  p.sums = sums.view(DType::kFloat32, {p.parts, p.terms()});
  p.d_colour = d_colours.optional_view(DType::kFloat32, {cloud.tiling.points, cloud.colours});
  p.with_features = call.attribute("with_features", bool(d_colours), 1);
}

}  // namespace jaxops::filtering
