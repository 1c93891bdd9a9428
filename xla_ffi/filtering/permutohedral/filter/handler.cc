// The FFI targets of the permutohedral filter.
#include "core/ffi/handler.h"

#include <cmath>

#include "filtering/checks.h"
#include "filtering/permutohedral/arguments.h"
#include "filtering/permutohedral/filter/blur_passes.h"

namespace jaxops::filtering {
namespace {

Batched read_planes(const FilterParams& p, const Buffer& buffer) {
  return buffer.view(p.lattice.cloud.scales.dtype, {p.channels, p.lattice.cloud.tiling.points});
}

Shape table_shape(const FilterParams& p, int packs) {
  return {packs, p.lattice.capacity, p.width * byte_width(p.lattice.cloud.scales.dtype)};
}

FilterParams read_filter(const Call& call) {
  FilterParams p{};
  p.lattice = read_lattice(call, LatticeForm::kSorted);
  const Buffer values = call.operand("values");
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
class ChannelPasses {
 public:
  ChannelPasses(const Device& device, Call& call, FilterParams& p, const Buffer& kept_table)
      : device_(device),
        call_(call),
        packs_(kept_table ? p.packs : call.attribute("packs_per_pass", 1, p.packs)),
        shape_(table_shape(p, packs_)),
        spare_(new_table("spare_table")) {
    p.table = kept_table ? aligned(kept_table.view(DType::kUInt8, shape_)) : new_table("table");
  }

  Batched new_table(std::string_view name) { return scratch_items(call_, name, shape_); }

  // Calls body(part), where `part` is `p` with the channels of one pass alone.
  template <typename Body>
  void each(const FilterParams& p, const Body& body) const {
    const int64_t plane_bytes = int64_t{p.lattice.cloud.tiling.points} * byte_width(p.values.dtype);
    for (int first = 0; first < p.channels; first += packs_ * p.width) {
      FilterParams part = p;
      part.channels = std::min(p.channels - first, packs_ * p.width);
      part.packs = ceil_div(part.channels, p.width);
      part.adds_to_colours = packs_ < p.packs;
      for (Batched* planes : {&part.values, &part.out, &part.d_out}) {
        if (*planes) planes->data += first * plane_bytes;
      }
      body(part);
    }
  }

  void splat_and_blur(const FilterParams& part, const Batched& values, const Batched& table,
                      BlurOrder order) const {
    auto blur_passes = BlurPasses::ending_in(device_, part, table, spare_);
    splat(device_, part, values, blur_passes.table());
    blur_passes.blur_all(order);
  }

 private:
  const Device& device_;
  Call& call_;
  const int packs_;
  const Shape shape_;
  const Batched spare_;
};

void filter_fwd(const Device& device, Call& call) {
  call.declare({"colours", "scales", "order", "starts", "vertices", "neighbours", "counts",
                "values", "origins"},
               {"out", "table"});
  FilterParams p = read_filter(call);
  p.out = read_planes(p, call.result("out"));
  const ChannelPasses passes(device, call, p, call.result("table"));
  if (call.items() == 0) return;
  passes.each(p, [&](const FilterParams& part) {
    passes.splat_and_blur(part, part.values, part.table, BlurOrder::kForward);
    slice(device, part);
  });
}

void filter_bwd(const Device& device, Call& call) {
  call.declare({"colours", "scales", "order", "starts", "vertices", "neighbours", "counts",
                "values", "table", "cotangent", "origins"},
               {"d_colours", "d_scales", "d_values"});
  FilterParams p = read_filter(call);
  const Cloud& cloud = p.lattice.cloud;
  const Buffer table = call.operand("table");
  const Buffer d_colours = call.result("d_colours"), d_scales = call.result("d_scales");
  p.d_out = read_planes(p, call.operand("cotangent"));
  p.d_colour = d_colours.optional_view(cloud.scales.dtype, {cloud.tiling.points, cloud.colours});
  p.d_scales = d_scales.optional_view(cloud.scales.dtype, {cloud.dims});
  if (const Buffer d_values = call.result("d_values")) p.out = read_planes(p, d_values);
  ChannelPasses passes(device, call, p, table);
  p.d_table = passes.new_table("d_table");
  if (call.items() == 0) return;
  if (!kIsCuda) {
    p.scale_sums = call.scratch<double>(
        "scale_sums", cloud.items * cloud.dims * std::min(cloud.tiling.tiles, kScaleSumParts));
  }
  if (p.packs > 1) device.zero(p.d_colour.data, d_colours.bytes());
  device.zero(p.d_scales.data, d_scales.bytes());
  passes.each(p, [&](const FilterParams& part) {
    // Only the features' gradient reads the forward table.
    if (!table && (p.d_colour || p.d_scales))
      passes.splat_and_blur(part, part.values, part.table, BlurOrder::kForward);
    passes.splat_and_blur(part, part.d_out, part.d_table, BlurOrder::kReversed);
    slice_backward(device, part);
  });
}

JAXOPS_TARGET("jaxops_lattice_filter_fwd_v2", filter_fwd);
JAXOPS_TARGET("jaxops_lattice_filter_bwd_v2", filter_bwd);

// Version 1 is the case with no origins, a pair of neighbours for every vertex, and a kept table.
JAXOPS_TARGET("jaxops_lattice_filter_fwd_v1", filter_fwd);
JAXOPS_TARGET("jaxops_lattice_filter_bwd_v1", filter_bwd);

}  // namespace
}  // namespace jaxops::filtering
