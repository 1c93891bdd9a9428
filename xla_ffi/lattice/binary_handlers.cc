// The FFI targets of the CRF of two classes.
#include "common/handler.h"
#include "lattice/arguments.h"
#include "lattice/binary.h"
#include "lattice/spreading.h"

namespace jaxops::lattice {
namespace {

constexpr int kUnarySlot = kLattices * kLatticeSlots, kMaxIterations = 1 << 10;
constexpr int64_t kFloatBytes = sizeof(float);

Batched read_pairs(const Sweep& p, const Buffer& buffer) {
  return aligned(buffer.view(DType::kFloat32, {p.lattices[0].cloud.tiling.points, 2}));
}

// Both calls begin with these operands: the two lattices, u, c.
Sweep read_sweep(Call& call) {
  Sweep p{};
  p.lattices[0] = read_lattice(call, 0, "capacity", false);
  p.lattices[1] = read_lattice(call, kLatticeSlots, "gaussian_capacity", false);
  const Cloud &bilateral = p.lattices[0].cloud, &gaussian = p.lattices[1].cloud;
  require(bilateral.scales.dtype == DType::kFloat32 && gaussian.scales.dtype == DType::kFloat32,
          "expected float32 scales");
  require(gaussian.dims >= 2 && gaussian.colours == 0 && bilateral.first_colour == gaussian.dims,
          "expected two or three axes, before any colours");
  positive("the number of colours", bilateral.colours, 3);
  p.iterations = call.attribute("iterations", 1, kMaxIterations);
  p.softmax = call.attribute("softmax", 0, 1);
  p.unary = call.operand(kUnarySlot, "unary").view(DType::kFloat32, {bilateral.tiling.points});
  p.coefficients =
      call.operand(kUnarySlot + 1, "coefficients").view(DType::kFloat32, {kCoefficients});
#ifndef JAXOPS_CUDA_MODULE
  for (int l = 0; l < kLattices; ++l) {
    p.segment_sums[l] = call.scratch<float>(
        product({call.items(), bilateral.tiling.tiles, p.lattices[l].entries, 2}));
  }
#endif
  return p;
}

Batched read_tables(const Sweep& p, int l, const Buffer& buffer) {
  return aligned(
      buffer.view(DType::kUInt8, {p.iterations + 1, p.lattices[l].capacity, kFloatBytes}));
}

Batched scratch_fields(Call& call, const Lattice& lattice) {
  return scratch_items(call, {2, lattice.capacity, kFloatBytes});
}

Filtering fields_of(const Sweep& p, int l) {
  Filtering fields{};
  fields.lattice = p.lattices[l];
  fields.width = 1;
  fields.channels = fields.packs = p.fields;
  return fields;
}

void sweep_and_blur(const Device& device, Sweep& p, Spreading (&spreadings)[kLattices]) {
  for (int l = 0; l < kLattices; ++l) p.targets[l] = spreadings[l].table();
  sweep(device, p);
  for (Spreading& spreading : spreadings) spreading.blur_all(p.is_backward);
}

// -> (result, each lattice's tables)
void binary_fwd(const Device& device, Call& call) {
  call.expect_slots(kUnarySlot + 2, 1 + kLattices);
  Sweep p = read_sweep(call);
  p.result = read_pairs(p, call.result(0, "result"));
  Batched spares[kLattices];
  for (int l = 0; l < kLattices; ++l) {
    p.tables[l] = read_tables(p, l, call.result(1 + l, "tables"));
    spares[l] = scratch_fields(call, p.lattices[l]);
  }
  if (call.items() == 0) return;
  const auto spreading = [&](int l) {
    Batched table = p.tables[l];
    table.data += (p.iterations - 1 - p.step) * (p.lattices[l].capacity * kFloatBytes);
    return Spreading::ending_in(device, fields_of(p, l), table, spares[l]);
  };
  for (; p.step < p.iterations; ++p.step) {
    p.fields = p.step == 0 ? 2 : 1;
    Spreading spreadings[] = {spreading(0), spreading(1)};
    sweep_and_blur(device, p, spreadings);
  }
  p.fields = 0;
  sweep(device, p);
}

// Further operands: each lattice's tables, the cotangent. -> (d_unary, sums, d_colours?)
void binary_bwd(const Device& device, Call& call) {
  call.expect_slots(kUnarySlot + 3 + kLattices, 3);
  Sweep p = read_sweep(call);
  const Cloud& cloud = p.lattices[0].cloud;
  const Buffer sums = call.result(1, "sums");
  p.is_backward = true;
  p.result = read_pairs(p, call.operand(kUnarySlot + 2 + kLattices, "cotangent"));
  p.d_unary = call.result(0, "d_unary").view(DType::kFloat32, {cloud.tiling.points});
  p.parts = positive("the number of parts", sums.item_shape(2)[0], cloud.tiling.tiles);
  p.sums =
      sums.view(DType::kFloat32, {p.parts, kCoefficients + cloud.dims + p.lattices[1].cloud.dims});
  p.d_colour = call.result(2, "d_colours")
                   .optional_view(DType::kFloat32, {cloud.tiling.points, cloud.colours});
  p.with_features = call.attribute("with_features", bool(call.result(2, "d_colours")), 1);
  p.carried = scratch_items(call, {kLattices, cloud.tiling.points, kFloatBytes});
  Batched spares[kLattices];
  for (int l = 0; l < kLattices; ++l) {
    p.tables[l] = read_tables(p, l, call.operand(kUnarySlot + 2 + l, "tables"));
    spares[l] = scratch_fields(call, p.lattices[l]);
    p.d_tables[l] = scratch_fields(call, p.lattices[l]);
  }
  if (call.items() == 0) return;
  device.zero(p.sums.data, sums.bytes());
  const auto spreading = [&](int l) {
    return Spreading(device, fields_of(p, l), spares[l], p.d_tables[l]);
  };
  for (p.step = p.iterations; p.step > 0; --p.step) {
    p.fields = p.step == 1 && p.with_features ? 2 : 1;
    Spreading spreadings[] = {spreading(0), spreading(1)};
    sweep_and_blur(device, p, spreadings);
    for (int l = 0; l < kLattices; ++l)
      p.d_tables[l] = spreadings[l].table(), spares[l] = spreadings[l].spare();
  }
  p.fields = 0;
  sweep(device, p);
}

JAXOPS_TARGET("jaxops_lattice_binary_fwd_v1", binary_fwd);
JAXOPS_TARGET("jaxops_lattice_binary_bwd_v1", binary_bwd);

}  // namespace
}  // namespace jaxops::lattice
