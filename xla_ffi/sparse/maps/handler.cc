// The FFI targets that build neighbour maps, and that rearrange them for the convolution.
#include "core/ffi/handler.h"

#include <numeric>

#include "sparse/arguments.h"
#include "sparse/maps/params.h"

namespace jaxops::sparse {
namespace {

// The operands coords and count, with this prefix to their names.
Sites read_sites(const Call& call, const std::string& prefix) {
  const Buffer coords = call.operand(prefix + "coords");
  const int capacity = checked("rows", coords.item_shape(2)[0]);
  return {aligned_view(coords, {capacity, 4}),
          call.operand(prefix + "count").view(DType::kInt32, {}), capacity};
}

// Whether the stride divides the coordinates, as in a convolution, or multiplies them, as in a
// transposed one. The second counts the taps backwards, so that its sources ascend with them too.
enum class Direction { kDown, kUp };

Window read_window(const Call& call, Direction direction) {
  const bool upwards = direction == Direction::kUp;
  Window window;
  for (int a = 0; a < 3; ++a) {
    Axis& axis = window.axes[a];
    const int stride = axis_attribute(call, "stride", a, 1, kMaxStep);
    const int padding = axis_attribute(call, "padding", a, 0, kMaxShift);
    axis.taps = axis_attribute(call, "taps", a, 1, kMaxSide);
    axis.dilation = axis_attribute(call, "dilation", a, 1, kMaxStep);
    axis.shift = upwards ? axis.dilation * (axis.taps - 1) - padding : padding;
    (upwards ? axis.source_step : axis.out_step) = FastDivmod(stride);
    axis.period = axis.out_step.value() / std::gcd(axis.out_step.value(), axis.dilation);
    axis.size = -1;
  }
  return window;
}

NeighbourMap read_table(const Call& call, int64_t sources) {
  const Buffer table = call.operand("table");
  const Shape shape = table.item_shape(2);
  check_entries(shape[0], checked_taps(shape[1]));
  return {table.view(DType::kInt32, shape), int(shape[0]), int(shape[1]), checked("rows", sources)};
}

void neighbour_map(const Device& device, Call& call) {
  call.declare({"coords", "count", "target_coords", "target_count"}, {"table", "disorder"});
  Lookup p{};
  p.items = call.items();
  p.source = read_sites(call, ""), p.target = read_sites(call, "target_");
  p.target_is_tensor = call.attribute("target_is_tensor", 0, 1);
  p.window = read_window(call, Direction::kDown);
  check_entries(p.target.capacity, p.window.taps());
  p.table = call.result("table").view(DType::kInt32, {p.target.capacity, p.window.taps()});
  p.disorder = call.result("disorder").view(DType::kBool, {});
  device.zero(p.disorder.data, p.items);
  look_up(device, p);
}

void output_sites(const Device& device, Call& call) {
  call.declare({"coords", "count"}, {"coords", "count", "required", "overflow"});
  const Sites source = read_sites(call, "");
  Window window = read_window(call, Direction(call.attribute("upwards", 0, 1)));
  for (int a = 0; a < 3; ++a)
    window.axes[a].size = axis_attribute(call, "size", a, -1, kCoordinateLimit);
  check_entries(source.capacity, window.taps());
  const NewSites out = read_new_sites(call);
  const Batched overflow = call.result("overflow").view(DType::kBool, {});
  if (call.items() > 0) generate_sites(device, call, source, window, out, overflow);
}

void reverse(const Device& device, Call& call) {
  call.declare({"table"}, {"reversed"});
  const Buffer reversed = call.result("reversed");
  const NeighbourMap table = read_table(call, reversed.item_shape(2)[0]);
  check_entries(table.sources, table.taps);
  reverse_table(device, call.items(), table,
                reversed.view(DType::kInt32, {table.sources, table.taps}));
}

// A KernelMap keeps the rulebook of a symmetric map, so that one is written in full. Version 1
// knows no such maps.
template <int kVersion>
void rulebook(const Device& device, Call& call) {
  call.declare({"table"}, {"pairs", "starts"});
  const NeighbourMap table = read_table(call, kMaxEntries);
  const bool symmetric = kVersion > 1 && call.attribute("symmetric", 0, 1);
  const int taps = listed_taps(table.taps, symmetric), size = table.rows * taps;
  const Rulebook book{aligned_view(call.result("pairs"), {size, 2}),
                      call.result("starts").view(DType::kInt32, {taps + 1}), taps,
                      symmetric ? size : 0};
  if (call.items() > 0) list_pairs(device, call, table, book);
}

void schedule(const Device& device, Call& call) {
  call.declare({"table"}, {"order"});
  const NeighbourMap table = read_table(call, kMaxEntries);
  int size[3];
  for (int a = 0; a < 3; ++a) size[a] = axis_attribute(call, "taps", a, 1, kMaxSide);
  require(size[0] * size[1] * size[2] == table.taps, "the table has ", table.taps,
          " taps, unlike the attributes");
  checked("taps", table.taps, kMaxScheduledTaps);
  checked("items", call.items());
  schedule_rows(device, call, table, size, call.result("order").view(DType::kInt32, {table.rows}));
}

JAXOPS_TARGET("jaxops_sparse_table_v1", neighbour_map);
JAXOPS_TARGET("jaxops_sparse_sites_v1", output_sites);
JAXOPS_TARGET("jaxops_sparse_reverse_v1", reverse);
JAXOPS_TARGET("jaxops_sparse_pairs_v1", rulebook<1>);
JAXOPS_TARGET("jaxops_sparse_pairs_v2", rulebook<2>);
JAXOPS_TARGET("jaxops_sparse_schedule_v1", schedule);

}  // namespace
}  // namespace jaxops::sparse
