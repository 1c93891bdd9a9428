// The FFI targets of the lattice ops: each checks its call, then hands it to the back end.
#include <cmath>

#include "common/handler.h"
#include "lattice/arguments.h"
#include "lattice/spreading.h"
#include "lattice/update.h"
#include "lattice/window.h"

namespace jaxops::lattice {
namespace {

constexpr int kMaxChannels = 1 << 24;

// (colours?, scales, mask?) -> (order, starts, vertices, neighbours, counts, not_finite)
void build_lattice(const Device& device, Call& call) {
  call.expect_slots(3, 6);
  Building p{};
  p.lattice = read_layout(call, 0, "capacity", call.attribute("sorted", 0, 1));
  read_results(call, p.lattice);
  const int64_t items = call.items(), points = p.lattice.cloud.tiling.points;
  p.mask = call.operand(2, "mask").optional_view(DType::kBool, {points});
  p.not_finite = call.result(5, "not_finite").view(DType::kBool, {points});
  if (items == 0) return;
  p.slots = std::min<int64_t>(int64_t{p.lattice.capacity} * 3 / 2 + kSlotRun, INT32_MAX) | 1;
  p.table = call.scratch<uint64_t>(items * p.slots);
  p.vertex_in_slot = call.scratch<int>(items * p.slots);
  p.name_of_vertex = call.scratch<uint64_t>(items * p.lattice.capacity);
  p.boxes = call.scratch<int>(items * p.lattice.cloud.tiling.tiles * kBoxNumbers);
  device.zero(p.table, items * p.slots * sizeof(uint64_t));
  device.zero(p.lattice.counts.data, items * kCounts * sizeof(int));
  build(device, p);
}

Batched read_planes(const Filtering& p, const Buffer& buffer) {
  return buffer.view(p.lattice.cloud.scales.dtype, {p.channels, p.lattice.cloud.tiling.points});
}

Shape table_shape(const Filtering& p) {
  return {p.packs, p.lattice.capacity, p.width * byte_width(p.lattice.cloud.scales.dtype)};
}

// Both calls begin with the lattice and the values.
Filtering read_filter(const Call& call) {
  Filtering p{};
  p.lattice = read_lattice(call, 0, "capacity", true);
  const Buffer values = call.operand(kLatticeSlots, "values");
  const Cloud& cloud = p.lattice.cloud;
  p.channels = positive("the number of channels", values.item_shape(2)[0], kMaxChannels);
  p.width = cloud.scales.dtype == DType::kFloat32 && p.channels > 2 ? 4 : 2;
  p.packs = ceil_div(p.channels, p.width);
  p.alpha = std::sqrt(cloud.dims + 1) * std::pow(4 * std::acos(-1.0) / 3, cloud.dims / 2.0);
  p.values = read_planes(p, values);
  return p;
}

void splat_and_blur(const Device& device, Call& call, const Filtering& p, const Batched& values,
                    const Batched& table, bool reversed) {
  auto spreading = Spreading::ending_in(device, p, table, scratch_items(call, table_shape(p)));
  splat(device, p, values, spreading.table());
  spreading.blur_all(reversed);
}

// -> (out, table)
void filter_fwd(const Device& device, Call& call) {
  call.expect_slots(kLatticeSlots + 1, 2);
  Filtering p = read_filter(call);
  p.out = read_planes(p, call.result(0, "out"));
  p.table = aligned(call.result(1, "table").view(DType::kUInt8, table_shape(p)));
  if (call.items() == 0) return;
  splat_and_blur(device, call, p, p.values, p.table, false);
  slice(device, p);
}

// Further operands: the table, the cotangent. -> (d_colours?, d_scales?, d_values?)
void filter_bwd(const Device& device, Call& call) {
  call.expect_slots(kLatticeSlots + 3, 3);
  Filtering p = read_filter(call);
  const Cloud& cloud = p.lattice.cloud;
  const Buffer d_colours = call.result(0, "d_colours"), d_scales = call.result(1, "d_scales");
  p.table = aligned(call.operand(kLatticeSlots + 1, "table").view(DType::kUInt8, table_shape(p)));
  p.d_out = read_planes(p, call.operand(kLatticeSlots + 2, "cotangent"));
  p.d_colour = d_colours.optional_view(cloud.scales.dtype, {cloud.tiling.points, cloud.colours});
  p.d_scales = d_scales.optional_view(cloud.scales.dtype, {cloud.dims});
  if (const Buffer d_values = call.result(2, "d_values")) p.out = read_planes(p, d_values);
  if (call.items() == 0) return;
  if (p.packs > 1) device.zero(p.d_colour.data, d_colours.bytes());
  device.zero(p.d_scales.data, d_scales.bytes());
  p.d_table = scratch_items(call, table_shape(p));
  splat_and_blur(device, call, p, p.d_out, p.d_table, true);
  slice_backward(device, p, call);
}

// Operands 0 to 3: logits?, and either none or all of the two filters and their weights.
Update read_update(const Call& call, const Buffer& out) {
  const Shape shape = out.item_shape(2);
  const DType dtype = real_dtype(out);
  const Buffer weights = call.operand(3, "weights");
  Update p{};
  p.items = call.items();
  p.classes = positive("the number of classes", shape[0], kMaxChannels);
  p.points = positive("the number of points", shape[1], 1 << 30);
  p.parts = ceil_div(p.points, std::max(32, 256 / p.classes / 32 * 32));  // unless sums fix it
  p.by_mass = call.attribute("by_mass", 0, 1);
  p.softmax = call.attribute("softmax", 0, 1);
  p.logits = call.operand(0, "logits").optional_view(dtype, shape);
  for (int l = 0; l < 2 && weights; ++l)
    p.filtered[l] = call.operand(1 + l, "a filter").view(dtype, shape);
  p.weights = weights.optional_view(dtype, {2, p.classes});
  p.out = out.view(dtype, shape);
  return p;
}

void update_fwd(const Device& device, Call& call) {
  call.expect_slots(4, 1);
  Update p = read_update(call, call.result(0, "out"));
  if (p.items > 0) update(device, p);
}

// Operand 4: the cotangent. -> (d_logits?, and if there are weights, the other three gradients)
void update_bwd(const Device& device, Call& call) {
  const bool weighted = bool(call.operand(3, "weights"));
  call.expect_slots(5, weighted ? 4 : 1);
  const Buffer cotangent = call.operand(4, "cotangent"), d_weights = call.result(3, "d_weights");
  Update p = read_update(call, cotangent);
  const Shape shape = cotangent.item_shape(2);
  p.d_logits = call.result(0, "d_logits").optional_view(cotangent.dtype(), shape);
  if (weighted) p.parts = positive("the number of parts", d_weights.item_shape(3)[0], 1 << 24);
  for (int l = 0; l < 2 && weighted; ++l)
    p.d_filtered[l] = call.result(1 + l, "a filter's gradient").view(cotangent.dtype(), shape);
  p.d_weights = d_weights.optional_view(cotangent.dtype(), {p.parts, 2, p.classes});
  device.zero(p.d_weights.data, d_weights.bytes());
  if (p.items > 0) update_backward(device, p);
}

Shape planes(const Window& p, int64_t count) {
  return {count, p.extent[0], p.extent[1], p.extent[2]};
}

// Operands 0 to 2: x, guide?, scales
Window read_window(const Call& call) {
  constexpr const char *kRadii[] = {"radius_z", "radius_y", "radius_x"},
                       *kMargins[] = {"margin_z", "margin_y", "margin_x"};
  constexpr int kMaxSide = 1 << 30;
  const Buffer x = call.operand(0, "x"), guide = call.operand(1, "guide");
  const Shape shape = x.item_shape(4);
  Window p{};
  p.items = call.items();
  p.channels = positive("the number of channels", shape[0], kMaxChannels);
  p.colours =
      guide ? positive("the number of colours", guide.item_shape(4)[0], kMaxChannels) : p.channels;
  p.pixels = positive("the number of pixels", product({shape[1], shape[2], shape[3]}), INT32_MAX);
  for (int a = 0; a < 3; ++a) {
    p.extent[a] = positive("a side", shape[1 + a], kMaxSide);
    p.radius[a] = call.attribute(kRadii[a], 0, 1 << 23);
    p.margin[a] = call.attribute(kMargins[a], 0, (p.extent[a] - 1) / 2);
  }
  p.x = x.view(real_dtype(x), shape);
  p.guide = guide.optional_view(x.dtype(), planes(p, p.colours));
  p.scales = call.operand(2, "scales").view(x.dtype(), {3 + p.colours});
  return p;
}

void window_fwd(const Device& device, Call& call) {
  call.expect_slots(3, 1);
  Window p = read_window(call);
  p.sums = call.result(0, "sums").view(call.operand(0, "x").dtype(), planes(p, p.channels + 1));
  if (p.items > 0) window_sums(device, p);
}

// Operand 3: the cotangent. -> (moments, d_x, d_guide if there is a guide)
void window_bwd(const Device& device, Call& call) {
  const bool guided = bool(call.operand(1, "guide"));
  call.expect_slots(4, 2 + guided);
  Window p = read_window(call);
  const DType dtype = call.operand(0, "x").dtype();
  p.sums = call.operand(3, "cotangent").view(dtype, planes(p, p.channels + 1));
  p.moments = call.result(0, "moments").view(dtype, {p.groups(), kScaleSums});
  p.d_x = call.result(1, "d_x").view(dtype, planes(p, p.channels));
  if (guided) p.d_guide = call.result(2, "d_guide").view(dtype, planes(p, p.colours));
  if (p.items > 0) window_sums_backward(device, p, call);
}

JAXOPS_TARGET("jaxops_lattice_build_v1", build_lattice);
JAXOPS_TARGET("jaxops_lattice_filter_fwd_v1", filter_fwd);
JAXOPS_TARGET("jaxops_lattice_filter_bwd_v1", filter_bwd);
JAXOPS_TARGET("jaxops_lattice_update_fwd_v1", update_fwd);
JAXOPS_TARGET("jaxops_lattice_update_bwd_v1", update_bwd);
JAXOPS_TARGET("jaxops_lattice_window_fwd_v1", window_fwd);
JAXOPS_TARGET("jaxops_lattice_window_bwd_v1", window_bwd);

}  // namespace
}  // namespace jaxops::lattice
