// The FFI targets of the lattice ops: each checks its call, then hands it to the back end.
#include "core/ffi/handler.h"

#include <cmath>

#include "filtering/bilateral/params.h"
#include "filtering/crf/update/params.h"
#include "filtering/permutohedral/arguments.h"
#include "filtering/permutohedral/build/origins.h"
#include "filtering/permutohedral/filter/blur_passes.h"

namespace jaxops::filtering {
namespace {

constexpr int kMaxChannels = 1 << 24;

// (colours, scales, mask?) -> origins
void lattice_origins(const Device& device, Call& call) {
  call.expect_slots(3, 1);
  const Buffer colours = call.operand(0, "colours"), scales = call.operand(1, "scales");
  const DType dtype = real_dtype(scales);
  OriginSearch p{};
  p.items = call.items();
  p.dims = positive("the number of features", scales.item_shape(1)[0], kMaxDims);
  p.points = positive("the number of points", colours.item_shape(2)[0], INT32_MAX);
  p.colours = positive("the number of colours", colours.item_shape(2)[1], p.dims);
  p.first_colour = call.attribute("first_colour", 0, p.dims - p.colours);
  p.colour = colours.view(dtype, {p.points, p.colours});
  p.scales = scales.view(dtype, {p.dims});
  p.mask = call.operand(2, "mask").optional_view(DType::kBool, {p.points});
  p.origins = call.result(0, "origins").view(dtype, {p.dims});
  if (p.items > 0) find_origins(device, p);
}

// (colours?, scales, mask?, origins?) -> (order, starts, vertices, neighbours, counts, not_finite)
void build_lattice(const Device& device, Call& call) {
  call.expect_slots(4, 6);
  Building p{};
  p.lattice = read_layout(call, {0, 3, "capacity"}, call.attribute("sorted", 0, 1));
  read_results(call, p.lattice);
  const int64_t items = call.items(), points = p.lattice.cloud.tiling.points;
  p.mask = call.operand(2, "mask").optional_view(DType::kBool, {points});
  p.not_finite = call.result(5, "not_finite").view(DType::kBool, {points});
  if (items == 0) return;
  p.most_slots = slots_for(p.lattice.capacity);
  p.names = call.scratch<uint64_t>(items * p.most_slots);
  p.owners = call.scratch<unsigned>(items * p.most_slots);
  p.claimed_slots = call.scratch<int>(items * p.lattice.capacity);
  p.uses = call.scratch<TableUse>(items);
  p.boxes = call.scratch<int>(items * p.lattice.cloud.tiling.tiles * kBoxNumbers);
  device.zero(p.lattice.counts.data, items * kCounts * sizeof(int));
  build(device, p);
}

Batched read_planes(const Filtering& p, const Buffer& buffer) {
  return buffer.view(p.lattice.cloud.scales.dtype, {p.channels, p.lattice.cloud.tiling.points});
}

Shape table_shape(const Filtering& p, int packs) {
  return {packs, p.lattice.capacity, p.width * byte_width(p.lattice.cloud.scales.dtype)};
}

// Both calls begin with the lattice and the values.
Filtering read_filter(const Call& call, int origins_slot) {
  Filtering p{};
  p.lattice = read_lattice(call, {0, origins_slot, "capacity"}, true);
  const Buffer values = call.operand(kLatticeSlots, "values");
  const Cloud& cloud = p.lattice.cloud;
  p.channels = positive("the number of channels", values.item_shape(2)[0], kMaxChannels);
  p.width = cloud.scales.dtype == DType::kFloat32 && p.channels > 2 ? 4 : 2;
  p.packs = ceil_div(p.channels, p.width);
  p.alpha = std::sqrt(cloud.dims + 1) * std::pow(4 * std::acos(-1.0) / 3, cloud.dims / 2.0);
  p.values = read_planes(p, values);
  return p;
}

// The forward call may keep its table for the backward one. If it does not, both take the channels
// in several passes, through smaller tables in their scratch memory.
class Passes {
 public:
  Passes(const Device& device, Call& call, Filtering& p, const Buffer& kept_table)
      : device_(device),
        call_(call),
        packs_(kept_table ? p.packs : call.attribute("packs_per_pass", 1, p.packs)),
        shape_(table_shape(p, packs_)),
        spare_(new_table()) {
    p.table = kept_table ? aligned(kept_table.view(DType::kUInt8, shape_)) : new_table();
  }

  Batched new_table() { return scratch_items(call_, shape_); }

  // Calls body(part), where `part` is `p` with the channels of one pass alone.
  template <typename Body>
  void each(const Filtering& p, const Body& body) const {
    const int64_t plane_bytes = int64_t{p.lattice.cloud.tiling.points} * byte_width(p.values.dtype);
    for (int first = 0; first < p.channels; first += packs_ * p.width) {
      Filtering part = p;
      part.channels = std::min(p.channels - first, packs_ * p.width);
      part.packs = ceil_div(part.channels, p.width);
      part.adds_to_colours = packs_ < p.packs;
      for (Batched* planes : {&part.values, &part.out, &part.d_out}) {
        if (*planes) planes->data += first * plane_bytes;
      }
      body(part);
    }
  }

  void splat_and_blur(const Filtering& part, const Batched& values, const Batched& table,
                      bool reversed) const {
    auto spreading = Spreading::ending_in(device_, part, table, spare_);
    splat(device_, part, values, spreading.table());
    spreading.blur_all(reversed);
  }

 private:
  const Device& device_;
  Call& call_;
  const int packs_;
  const Shape shape_;
  const Batched spare_;
};

// A further operand: origins? -> (out, table?)
void filter_fwd(const Device& device, Call& call) {
  call.expect_slots(kLatticeSlots + 2, 2);
  Filtering p = read_filter(call, kLatticeSlots + 1);
  p.out = read_planes(p, call.result(0, "out"));
  const Passes passes(device, call, p, call.result(1, "table"));
  if (call.items() == 0) return;
  passes.each(p, [&](const Filtering& part) {
    passes.splat_and_blur(part, part.values, part.table, /*reversed=*/false);
    slice(device, part);
  });
}

// Further operands: table?, the cotangent, origins? -> (d_colours?, d_scales?, d_values?)
void filter_bwd(const Device& device, Call& call) {
  call.expect_slots(kLatticeSlots + 4, 3);
  Filtering p = read_filter(call, kLatticeSlots + 3);
  const Cloud& cloud = p.lattice.cloud;
  const Buffer table = call.operand(kLatticeSlots + 1, "table");
  const Buffer d_colours = call.result(0, "d_colours"), d_scales = call.result(1, "d_scales");
  p.d_out = read_planes(p, call.operand(kLatticeSlots + 2, "cotangent"));
  p.d_colour = d_colours.optional_view(cloud.scales.dtype, {cloud.tiling.points, cloud.colours});
  p.d_scales = d_scales.optional_view(cloud.scales.dtype, {cloud.dims});
  if (const Buffer d_values = call.result(2, "d_values")) p.out = read_planes(p, d_values);
  Passes passes(device, call, p, table);
  p.d_table = passes.new_table();
  if (call.items() == 0) return;
  if (!kIsCuda) {
    p.scale_sums = call.scratch<double>(cloud.items * cloud.dims *
                                        std::min(cloud.tiling.tiles, kScaleSumParts));
  }
  if (p.packs > 1) device.zero(p.d_colour.data, d_colours.bytes());
  device.zero(p.d_scales.data, d_scales.bytes());
  passes.each(p, [&](const Filtering& part) {
    // Only the features' gradient reads the forward table.
    if (!table && (p.d_colour || p.d_scales))
      passes.splat_and_blur(part, part.values, part.table, /*reversed=*/false);
    passes.splat_and_blur(part, part.d_out, part.d_table, /*reversed=*/true);
    slice_backward(device, part);
  });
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

// Operands 0 to 2: x, guide?, scales. The penalties and their flag come last, or are absent.
Window read_window(const Call& call, int penalties_slot) {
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
  p.penalties = call.operand(penalties_slot, "penalties")
                    .optional_view(x.dtype(), {p.extent[0], p.extent[1], p.extent[2]});
  const Buffer has_holes = call.operand(penalties_slot + 1, "has_holes");
  require(bool(has_holes) == bool(p.penalties), "penalties and has_holes go together");
  p.has_holes = has_holes.optional_view(DType::kBool, {1});
  return p;
}

void window_fwd(const Device& device, Call& call) {
  call.expect_slots(5, 1);
  Window p = read_window(call, 3);
  p.sums = call.result(0, "sums").view(call.operand(0, "x").dtype(), planes(p, p.channels + 1));
  if (p.items > 0) window_sums(device, p);
}

// Operand 3: the cotangent. -> (moments, d_x, d_guide if there is a guide)
void window_bwd(const Device& device, Call& call) {
  const bool guided = bool(call.operand(1, "guide"));
  call.expect_slots(6, 2 + guided);
  Window p = read_window(call, 4);
  const DType dtype = call.operand(0, "x").dtype();
  p.sums = call.operand(3, "cotangent").view(dtype, planes(p, p.channels + 1));
  p.moments = call.result(0, "moments").view(dtype, {p.groups(), kScaleSums});
  p.d_x = call.result(1, "d_x").view(dtype, planes(p, p.channels));
  if (guided) p.d_guide = call.result(2, "d_guide").view(dtype, planes(p, p.colours));
  if (p.items > 0) window_sums_backward(device, p, call);
}

JAXOPS_TARGET("jaxops_lattice_origins_v1", lattice_origins);
JAXOPS_TARGET("jaxops_lattice_build_v2", build_lattice);
JAXOPS_TARGET("jaxops_lattice_filter_fwd_v2", filter_fwd);
JAXOPS_TARGET("jaxops_lattice_filter_bwd_v2", filter_bwd);
JAXOPS_TARGET("jaxops_lattice_update_fwd_v1", update_fwd);
JAXOPS_TARGET("jaxops_lattice_update_bwd_v1", update_bwd);
JAXOPS_TARGET("jaxops_lattice_window_fwd_v2", window_fwd);
JAXOPS_TARGET("jaxops_lattice_window_bwd_v2", window_bwd);

// Version 1 is the case with no origins or penalties, a pair for every vertex, and a kept table.
JAXOPS_TARGET("jaxops_lattice_build_v1", build_lattice);
JAXOPS_TARGET("jaxops_lattice_filter_fwd_v1", filter_fwd);
JAXOPS_TARGET("jaxops_lattice_filter_bwd_v1", filter_bwd);
JAXOPS_TARGET("jaxops_lattice_window_fwd_v1", window_fwd);
JAXOPS_TARGET("jaxops_lattice_window_bwd_v1", window_bwd);

}  // namespace
}  // namespace jaxops::filtering
