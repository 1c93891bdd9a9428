// The FFI targets that build a permutohedral lattice.
#include "core/ffi/handler.h"

#include "filtering/checks.h"
#include "filtering/permutohedral/arguments.h"
#include "filtering/permutohedral/build/origins.h"
#include "filtering/permutohedral/build/params.h"

namespace jaxops::filtering {
namespace {

void lattice_origins(const Device& device, Call& call) {
  call.declare({"colours", "scales", "mask"}, {"origins"});
  const Buffer colours = call.operand("colours"), scales = call.operand("scales");
  const DType dtype = real_dtype(scales);
  OriginSearch p{};
  p.items = call.items();
  p.dims = positive("the number of features", scales.item_shape(1)[0], kMaxDims);
  p.points = positive("the number of points", colours.item_shape(2)[0], INT32_MAX);
  p.colours = positive("the number of colours", colours.item_shape(2)[1], p.dims);
  p.first_colour = call.attribute("first_colour", 0, p.dims - p.colours);
  p.colour = colours.view(dtype, {p.points, p.colours});
  p.scales = scales.view(dtype, {p.dims});
  p.mask = call.operand("mask").optional_view(DType::kBool, {p.points});
  p.origins = call.result("origins").view(dtype, {p.dims});
  if (p.items > 0) find_origins(device, p);
}

void build_lattice(const Device& device, Call& call) {
  call.declare({"colours", "scales", "mask", "origins"},
               {"order", "starts", "vertices", "neighbours", "counts", "not_finite"});
  BuildParams p{};
  p.lattice = read_new_lattice(call, LatticeForm(call.attribute("sorted", 0, 1)));
  const int64_t items = call.items(), points = p.lattice.cloud.tiling.points;
  p.mask = call.operand("mask").optional_view(DType::kBool, {points});
  p.not_finite = call.result("not_finite").view(DType::kBool, {points});
  if (items == 0) return;
  p.max_slots = slots_for(p.lattice.capacity);
  p.names = call.scratch<uint64_t>("slot_keys", items * p.max_slots);
  p.owners = call.scratch<unsigned>("slot_owners", items * p.max_slots);
  p.claimed_slots = call.scratch<int>("claimed_slots", items * p.lattice.capacity);
  p.uses = call.scratch<TableUse>("table_use", items);
  p.boxes = call.scratch<int>("tile_boxes", items * p.lattice.cloud.tiling.tiles * kBoxNumbers);
  device.zero(p.lattice.counts.data, items * kCounts * sizeof(int));
  build(device, p);
}

JAXOPS_TARGET("jaxops_lattice_origins_v1", lattice_origins);
JAXOPS_TARGET("jaxops_lattice_build_v2", build_lattice);

// Version 1 is the case with no origins, and a pair of neighbours for every vertex.
JAXOPS_TARGET("jaxops_lattice_build_v1", build_lattice);

}  // namespace
}  // namespace jaxops::filtering
