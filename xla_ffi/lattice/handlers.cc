// The FFI targets of the lattice ops: each checks its call, then hands it to the back end.
#include <cmath>

#include "common/handler.h"
#include "lattice/problem.h"
#include "lattice/update.h"
#include "lattice/window.h"

namespace jaxops::lattice {
namespace {

constexpr int kMaxChannels = 1 << 24;
constexpr const char* kExtents[] = {"extent_z", "extent_y", "extent_x"};

DType real_dtype(const Buffer& buffer) {
  require(buffer.dtype() == accumulator(buffer.dtype()), "expected float32 or float64, got ",
          buffer.dtype());
  return buffer.dtype();
}

int bounded(const char* name, int64_t size, int64_t most) {
  require(1 <= size && size <= most, name, " must lie in [1, ", most, "], got ", size);
  return size;
}

Batched aligned(const Batched& buffer) {
  require(buffer.aligned(16), "a lattice's buffers must be aligned to 16 bytes");
  return buffer;
}

// The calls on a lattice begin with these operands: colours?, scales.
class LatticeCall {
 public:
  explicit LatticeCall(Call& call) : call_(call), dtype_(real_dtype(call.operand(1, "scales"))) {
    Cloud& cloud = lattice_.cloud;
    const Buffer colours = call.operand(0, "colours"), scales = call.operand(1, "scales");
    cloud.items = call.items();
    cloud.dims = bounded("the number of features", scales.item_shape(1)[0], kMaxDims);
    const int axes = call.attribute("axes", 0, std::min(cloud.dims, 3));
    cloud.colours = cloud.dims - axes;
    const bool colour_first = call.attribute("colour_first", 0, 1);
    cloud.first_colour = colour_first ? 0 : axes;
    const int tile_points = dtype_ == DType::kFloat32 && cloud.dims <= kMaxKnownDims
                                ? kTilePoints<Dims<1>>
                                : kTilePoints<Dims<0>>;
    lattice_.entries = tile_points * (cloud.dims + 1);
    read_tiling(ceil_log2(tile_points));
    std::fill_n(cloud.axis, cloud.dims, -1);
    for (int axis = 3 - axes, j = colour_first ? cloud.colours : 0; axis < 3; ++axis, ++j) {
      cloud.axis[j] = axis;
      cloud.bits[j] = cloud.tiling.bits[axis];
    }
    lattice_.capacity =
        call.attribute("capacity", 1, int64_t{cloud.tiling.tiles} * lattice_.entries);
    cloud.scales = scales.view(dtype_, {cloud.dims});
    require(bool(colours) == (cloud.colours > 0), "expected ", cloud.colours, " colours");
    cloud.colour = colours.optional_view(dtype_, {cloud.tiling.points, cloud.colours});
  }

  // Operand 2: mask? -> (order, starts, vertices, neighbours, counts, not_finite)
  void build(const Device& device) {
    call_.expect_slots(3, 6);
    read_arrays([&](int slot, const char* name) { return call_.result(slot, name); });
    const int64_t items = call_.items(), points = lattice_.cloud.tiling.points;
    Building p{};
    p.lattice = lattice_;
    p.mask = call_.operand(2, "mask").optional_view(DType::kBool, {points});
    p.not_finite = call_.result(5, "not_finite").view(DType::kBool, {points});
    if (items == 0) return;
    p.slots = std::min<int64_t>(int64_t{lattice_.capacity} * 3 / 2 + 1, INT32_MAX);
    p.table = call_.scratch<uint64_t>(items * p.slots);
    p.vertex_in_slot = call_.scratch<int>(items * p.slots);
    p.entry_of_vertex = call_.scratch<unsigned>(items * lattice_.capacity);
    device.zero(p.table, items * p.slots * sizeof(uint64_t));
    device.zero(lattice_.counts.data, items * kCounts * sizeof(int));
    lattice::build(device, p);
  }

  // Operands 2 to 7: order, starts, vertices, neighbours, counts, values. -> (out, table)
  void filter(const Device& device) {
    call_.expect_slots(8, 2);
    Filtering p = read_filter();
    p.out = call_.result(0, "out").view(dtype_, planes(p));
    p.table = aligned(call_.result(1, "table").view(DType::kUInt8, table_shape(p)));
    if (call_.items() == 0) return;
    spread(device, p, p.values, p.table, false);
    slice(device, p);
  }

  // Operands 8 and 9: the table, the cotangent. -> (d_colours?, d_scales?, d_values?)
  void filter_backward(const Device& device) {
    call_.expect_slots(10, 3);
    Filtering p = read_filter();
    const Cloud& cloud = lattice_.cloud;
    const Buffer d_colours = call_.result(0, "d_colours"), d_scales = call_.result(1, "d_scales");
    p.table = aligned(call_.operand(8, "table").view(DType::kUInt8, table_shape(p)));
    p.d_out = call_.operand(9, "cotangent").view(dtype_, planes(p));
    p.d_colour = d_colours.optional_view(dtype_, {cloud.tiling.points, cloud.colours});
    p.d_scales = d_scales.optional_view(dtype_, {cloud.dims});
    p.out = call_.result(2, "d_values").optional_view(dtype_, planes(p));
    if (call_.items() == 0) return;
    if (p.packs > 1) device.zero(p.d_colour.data, d_colours.bytes());
    device.zero(p.d_scales.data, d_scales.bytes());
    p.d_table = scratch_table(p);
    spread(device, p, p.d_out, p.d_table, true);
    slice_backward(device, p, call_);
  }

 private:
  void read_tiling(int size_log2) {
    Tiling& tiling = lattice_.cloud.tiling;
    const unsigned x = call_.attribute("side_x", 0, size_log2),
                   y = call_.attribute("side_y", 0, size_log2 - x);
    tiling.bits[2] = {0, (1u << x) - 1};
    tiling.bits[1] = {x, (1u << y) - 1};
    tiling.bits[0] = {x + y, (1u << (size_log2 - x - y)) - 1};
    tiling.points = tiling.tiles = 1;
    for (int a = 0; a < 3; ++a) {
      tiling.extent[a] = call_.attribute(kExtents[a], 1, INT32_MAX);
      tiling.along[a] = Divisor(ceil_div(tiling.extent[a], tiling.bits[a].mask + 1));
      tiling.tiles = bounded("the number of tiles", int64_t{tiling.tiles} * tiling.along[a].value(),
                             INT32_MAX / lattice_.entries);
      tiling.points *= tiling.extent[a];
    }
  }

  template <typename Find>
  void read_arrays(const Find& find) {
    const int64_t tiles = lattice_.cloud.tiling.tiles, entries = lattice_.entries;
    lattice_.order = aligned(find(0, "order").view(DType::kUInt16, {tiles, entries}));
    lattice_.starts = find(1, "starts").view(DType::kUInt16, {tiles, entries / kChunk});
    lattice_.vertices = find(2, "vertices").view(DType::kInt32, {tiles, entries});
    lattice_.neighbours = aligned(
        find(3, "neighbours").view(DType::kInt32, {lattice_.cloud.dims + 1, lattice_.capacity, 2}));
    lattice_.counts = find(4, "counts").view(DType::kInt32, {kCounts});
  }

  Filtering read_filter() {
    read_arrays([&](int slot, const char* name) { return call_.operand(2 + slot, name); });
    const Buffer values = call_.operand(7, "values");
    const int dims = lattice_.cloud.dims;
    Filtering p{};
    p.lattice = lattice_;
    p.channels = bounded("the number of channels", values.item_shape(2)[0], kMaxChannels);
    p.width = dtype_ == DType::kFloat32 && p.channels > 2 ? 4 : 2;
    p.packs = ceil_div(p.channels, p.width);
    p.alpha = std::sqrt(dims + 1) * std::pow(4 * std::acos(-1.0) / 3, dims / 2.0);
    p.values = values.view(dtype_, planes(p));
    return p;
  }

  Shape planes(const Filtering& p) const { return {p.channels, lattice_.cloud.tiling.points}; }
  Shape table_shape(const Filtering& p) const {
    return {p.packs, lattice_.capacity, p.width * byte_width(dtype_)};
  }

  Batched scratch_table(const Filtering& p) {
    Batched table;
    table.bytes_per_item = product(table_shape(p));
    table.data = call_.scratch<char>(product({call_.items(), table.bytes_per_item}));
    return aligned(table);
  }

  // Splats and blurs. The blurs go to and fro, and end in `table`.
  void spread(const Device& device, const Filtering& p, const Batched& values, const Batched& table,
              bool reversed) {
    const int dims = lattice_.cloud.dims;
    Batched from = table, to = scratch_table(p);
    // Two axes a pass save launches but cost loads, which pays while the lattice is small.
    const int per_pass = call_.items() * lattice_.cloud.tiling.points <= 1 << 22 ? 2 : 1;
    if (ceil_div(dims + 1, per_pass) % 2 == 1) std::swap(from, to);
    clear(device, p, from);
    splat(device, p, values, from);
    const auto axis = [&](int step) {
      return step > dims ? kNoAxis : reversed ? dims - step : step;
    };
    for (int step = 0; step <= dims; step += per_pass, std::swap(from, to))
      blur(device, p, {axis(step), per_pass == 2 ? axis(step + 1) : kNoAxis}, from, to);
  }

  Call& call_;
  const DType dtype_;
  Lattice lattice_{};
};

void build_lattice(const Device& device, Call& call) { LatticeCall(call).build(device); }
void filter_fwd(const Device& device, Call& call) { LatticeCall(call).filter(device); }
void filter_bwd(const Device& device, Call& call) { LatticeCall(call).filter_backward(device); }

// Operands 0 to 3: logits?, and either none or all of the two filters and their weights.
Update read_update(const Call& call, const Buffer& out) {
  const Shape shape = out.item_shape(2);
  const DType dtype = real_dtype(out);
  const Buffer weights = call.operand(3, "weights");
  Update p{};
  p.items = call.items();
  p.classes = bounded("the number of classes", shape[0], kMaxChannels);
  p.points = bounded("the number of points", shape[1], 1 << 30);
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
  if (weighted) p.parts = bounded("the number of parts", d_weights.item_shape(3)[0], 1 << 24);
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
  p.channels = bounded("the number of channels", shape[0], kMaxChannels);
  p.colours =
      guide ? bounded("the number of colours", guide.item_shape(4)[0], kMaxChannels) : p.channels;
  p.pixels = bounded("the number of pixels", product({shape[1], shape[2], shape[3]}), INT32_MAX);
  for (int a = 0; a < 3; ++a) {
    p.extent[a] = bounded("a side", shape[1 + a], kMaxSide);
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
