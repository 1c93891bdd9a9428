// The sparse FFI targets: they check a call and hand it to the back end.
#include "core/ffi/handler.h"

#include <numeric>
#include <string>

#include "sparse/conv/params.h"
#include "sparse/norm/params.h"
#include "sparse/pool/params.h"

namespace jaxops::sparse {
namespace {

constexpr int kMaxSide = 32, kMaxTaps = kMaxSide * kMaxSide * kMaxSide, kMaxStep = 1024;
constexpr int kMaxChannels = 1 << 18, kMaxShift = 1 << 16, kMaxSlots = 1 << 20;
// Leaves room to round a number of rows or entries up to whole tiles.
constexpr int64_t kMaxEntries = INT32_MAX - (1 << 20);

int checked(const char* what, int64_t size, int64_t most = kMaxEntries) {
  require(size <= most, "there are ", size, " ", what, ", more than ", most);
  return size;
}

int checked_taps(int64_t taps) {
  require(taps >= 1, "there is no tap");
  return checked("taps", taps, kMaxTaps);
}

void check_entries(int64_t rows, int64_t taps) {
  checked("entries in a table", product({rows, taps}));
}

int64_t axis_attribute(const Call& call, const char* name, int axis, int64_t least, int64_t most) {
  return call.attribute((name + std::string("_") + "xyz"[axis]).c_str(), least, most);
}

Batched aligned_view(const Buffer& buffer, const Shape& item) {
  const Batched view = buffer.view(DType::kInt32, item);
  require(!kIsCuda || view.aligned(item.back() * sizeof(int)),
          "coords and pairs must be aligned to their rows");
  return view;
}

Sites read_sites(const Call& call, int slot) {
  const Buffer coords = call.operand(slot, "coords");
  const int capacity = checked("rows", coords.item_shape(2)[0]);
  return {aligned_view(coords, {capacity, 4}),
          call.operand(slot + 1, "count").view(DType::kInt32, {}), capacity};
}

NewSites read_new_sites(const Call& call) {
  const Buffer coords = call.result(0, "the new coords");
  const int capacity = checked("rows", coords.item_shape(2)[0]);
  return {aligned_view(coords, {capacity, 4}),
          call.result(1, "the new count").view(DType::kInt32, {}),
          call.result(2, "required").view(DType::kInt32, {}), capacity};
}

// Up-sampling counts the taps backwards, so that its sources ascend with them too.
Window read_window(const Call& call, bool upwards) {
  Window window;
  for (int a = 0; a < 3; ++a) {
    Axis& axis = window.axes[a];
    const int stride = axis_attribute(call, "stride", a, 1, kMaxStep);
    const int padding = axis_attribute(call, "padding", a, 0, kMaxShift);
    axis.taps = axis_attribute(call, "taps", a, 1, kMaxSide);
    axis.dilation = axis_attribute(call, "dilation", a, 1, kMaxStep);
    axis.shift = upwards ? axis.dilation * (axis.taps - 1) - padding : padding;
    (upwards ? axis.source_step : axis.out_step) = Divisor(stride);
    axis.period = axis.out_step.value() / std::gcd(axis.out_step.value(), axis.dilation);
    axis.size = -1;
  }
  return window;
}

Table read_table(const Call& call, int64_t sources) {
  const Buffer table = call.operand(0, "table");
  const Shape shape = table.item_shape(2);
  check_entries(shape[0], checked_taps(shape[1]));
  return {table.view(DType::kInt32, shape), int(shape[0]), int(shape[1]), checked("rows", sources)};
}

void cells(const Device& device, Call& call) {
  call.expect_slots(1, 1);
  const Buffer points = call.operand(0, "points");
  Quantisation p{};
  p.points = checked("points", points.item_shape(2)[0]);
  p.coordinates = points.view(accumulator(points.float_dtype()), {p.points, 3});
  p.cells = call.result(0, "cells").view(DType::kInt32, {p.points, 3});
  for (int a = 0; a < 3; ++a) {
    p.origin[a] = bit_cast<double>(axis_attribute(call, "origin", a, INT64_MIN, INT64_MAX));
    p.size[a] = bit_cast<double>(axis_attribute(call, "size", a, INT64_MIN, INT64_MAX));
  }
  find_cells(device, call.items(), p);
}

void table(const Device& device, Call& call) {
  call.expect_slots(4, 2);
  Lookup p{};
  p.items = call.items();
  p.source = read_sites(call, 0), p.target = read_sites(call, 2);
  p.target_is_tensor = call.attribute("target_is_tensor", 0, 1);
  p.window = read_window(call, false);
  p.planes = Divisor(p.window.axes[0].taps);
  check_entries(p.target.capacity, p.window.taps());
  p.table = call.result(0, "table").view(DType::kInt32, {p.target.capacity, p.window.taps()});
  p.disorder = call.result(1, "disorder").view(DType::kBool, {});
  device.zero(p.disorder.data, p.items);
  look_up(device, p);
}

void sites(const Device& device, Call& call) {
  call.expect_slots(2, 4);
  const Sites source = read_sites(call, 0);
  Window window = read_window(call, call.attribute("upwards", 0, 1));
  for (int a = 0; a < 3; ++a)
    window.axes[a].size = axis_attribute(call, "size", a, -1, kCoordinateLimit);
  check_entries(source.capacity, window.taps());
  const NewSites out = read_new_sites(call);
  const Batched overflow = call.result(3, "overflow").view(DType::kBool, {});
  if (call.items() > 0) generate_sites(device, call, source, window, out, overflow);
}

void merge(const Device& device, Call& call) {
  call.expect_slots(1, 6);
  const Buffer coords = call.operand(0, "coords");
  const int points = checked("rows", coords.item_shape(2)[0]);
  const auto list = [&](int slot, const char* name) {
    return call.result(slot, name).view(DType::kInt32, {points});
  };
  const Merging p{points,
                  aligned_view(coords, {points, 4}),
                  list(3, "index"),
                  list(4, "rows"),
                  list(5, "segments"),
                  read_new_sites(call)};
  if (checked("items", call.items()) > 0) merge_sites(device, call, p);
}

void reverse(const Device& device, Call& call) {
  call.expect_slots(1, 1);
  const Buffer reversed = call.result(0, "the reversed table");
  const Table table = read_table(call, reversed.item_shape(2)[0]);
  check_entries(table.sources, table.taps);
  reverse_table(device, call.items(), table,
                reversed.view(DType::kInt32, {table.sources, table.taps}));
}

void pairs(const Device& device, Call& call) {
  call.expect_slots(1, 2);
  const Table table = read_table(call, kMaxEntries);
  const Batched list = aligned_view(call.result(0, "pairs"), {table.rows * table.taps, 2});
  const Batched starts = call.result(1, "starts").view(DType::kInt32, {table.taps + 1});
  if (call.items() > 0) list_pairs(device, call, table, list, starts);
}

void schedule(const Device& device, Call& call) {
  call.expect_slots(1, 1);
  const Table table = read_table(call, kMaxEntries);
  int size[3];
  for (int a = 0; a < 3; ++a) size[a] = axis_attribute(call, "taps", a, 1, kMaxSide);
  require(size[0] * size[1] * size[2] == table.taps, "the table has ", table.taps,
          " taps, unlike the attributes");
  checked("taps", table.taps, kMaxScheduledTaps);
  checked("items", call.items());
  schedule_rows(device, call, table, size,
                call.result(0, "order").view(DType::kInt32, {table.rows}));
}

void reduce(const Device& device, Call& call) {
  call.expect_slots(5, 2);
  const Buffer x = call.operand(0, "x"), rows = call.operand(1, "rows"), y = call.result(0, "y");
  const Buffer segments = call.operand(2, "segments"), notes = call.result(1, "notes");
  const Buffer weights = call.operand(3, "weights"), chosen = call.operand(4, "chosen");
  Reduction p{};
  p.reducer = static_cast<Reducer>(call.attribute("reducer", 0, int(Reducer::kFirst)));
  require(p.reducer == Reducer::kSum ? !notes : !weights && !chosen,
          "only a sum has weights and choices, and it has no notes");
  p.sources = checked("rows", x.item_shape(2)[0]);
  p.channels = checked("channels", x.item_shape(2)[1]);
  p.outputs = checked("rows", y.item_shape(2)[0]);
  const Shape entries = segments ? rows.item_shape(1) : Shape{p.outputs, rows.item_shape(2)[1]};
  p.entries = checked("entries", product(entries));
  p.width = segments ? 0 : checked("entries", entries[1]);
  p.x = x.view(x.float_dtype(), {p.sources, p.channels});
  p.rows = rows.view(DType::kInt32, entries);
  p.segments = segments.optional_view(DType::kInt32, entries);
  p.weights = weights.optional_view(accumulator(x.dtype()), entries);
  p.chosen = chosen.optional_view(DType::kInt32, {p.sources, p.channels});
  p.y = y.view(x.dtype(), {p.outputs, p.channels});
  if (p.reducer != Reducer::kSum) {
    p.notes = notes.view(DType::kInt32, {p.outputs, p.picks() ? p.channels : 1});
  }
  if (call.items() > 0) reduce_rows(device, call, p);
}

// `x` is summed against weights to give arrays like `y`.
Contraction read_contraction(const Call& call, const Buffer& x, const Buffer& y, int64_t taps) {
  Contraction p{};
  p.items = call.items(), p.dtype = x.float_dtype(), p.taps = checked_taps(taps);
  p.groups = call.attribute("groups", 1, kMaxChannels);
  p.ins = checked("channels", x.item_shape(2)[1], kMaxChannels) / p.groups;
  p.outs = checked("channels", y.item_shape(2)[1], kMaxChannels) / p.groups;
  p.sources = checked("rows", x.item_shape(2)[0]);
  p.rows = checked("rows", y.item_shape(2)[0]);
  p.tensor_cores = call.attribute("tensor_cores", 0, 1);
  checked("weights for an output channel", product({p.taps, p.ins}));
  return p;
}

Norm read_rows(const Call& call, const Buffer& x, int count_slot) {
  Norm p{};
  p.dtype = x.float_dtype();
  p.rows = checked("rows", x.item_shape(2)[0]);
  p.channels = checked("channels", x.item_shape(2)[1]);
  p.x = x.view(p.dtype, {p.rows, p.channels});
  p.count = call.operand(count_slot, "count").view(DType::kInt32, {});
  p.has_runs = call.shares_in_part();
  return p;
}

Batched statistic(const Norm& p, const Buffer& buffer) {
  return buffer.view(accumulator(p.dtype), {p.channels});
}

Batched parameter(const Norm& p, const Buffer& buffer) {
  const bool is_narrow = buffer && buffer.dtype() == p.dtype;
  return buffer.optional_view(is_narrow ? p.dtype : accumulator(p.dtype), {p.channels});
}

// Adds the operands from `slot` on: mean, var, scale?, bias?, residual?
Norm read_norm(const Call& call, Norm p, int slot) {
  p.mean = statistic(p, call.operand(slot, "mean"));
  p.var = statistic(p, call.operand(slot + 1, "var"));
  p.scale = parameter(p, call.operand(slot + 2, "scale"));
  p.bias = parameter(p, call.operand(slot + 3, "bias"));
  p.residual = call.operand(slot + 4, "residual").optional_view(p.dtype, {p.rows, p.channels});
  p.epsilon = call.real_attribute("epsilon", 0, 1e30), p.relu = call.attribute("relu", 0, 1);
  return p;
}

// A norm's operands may follow its own six.
void convolution(const Device& device, Call& call) {
  const bool has_norm{call.operand(6, "mean")};
  call.expect_slots(has_norm ? 11 : 6, 1);
  const Buffer x = call.operand(0, "x"), table = call.operand(3, "table"), y = call.result(0, "y");
  Convolution p{};
  static_cast<Contraction&>(p) = read_contraction(call, x, y, table.item_shape(2)[1]);
  check_entries(p.rows, p.taps);
  p.flipped = call.attribute("flipped", 0, 1), p.transposed = call.attribute("transposed", 0, 1);
  p.x = x.view(p.dtype, {p.sources, p.in_channels()});
  p.kernel = call.operand(1, "kernel")
                 .view(p.dtype, p.transposed ? Shape{p.taps, p.outs, p.in_channels()}
                                             : Shape{p.taps, p.ins, p.out_channels()});
  p.bias = call.operand(2, "bias").optional_view(p.dtype, {p.out_channels()});
  p.table = table.view(DType::kInt32, {p.rows, p.taps});
  p.count = call.operand(4, "count").view(DType::kInt32, {});
  p.order = call.operand(5, "order").optional_view(DType::kInt32, {p.rows});
  p.y = y.view(p.dtype, {p.rows, p.out_channels()});
  Norm norm = has_norm ? read_norm(call, read_rows(call, y, 4), 6) : Norm{};
  if (!p.y) return;
  p.items_per_kernel = p.kernel.sharing(p.items);
  if constexpr (kIsCuda) {
    if (has_norm && convolve_and_normalise(device, call, p, norm)) return;
  }
  convolve(device, call, p);
  norm.y = p.y;
  if (has_norm) normalise(device, call, norm);
}

void convolution_kernel_gradient(const Device& device, Call& call) {
  call.expect_slots(4, 1);
  const Buffer x = call.operand(0, "x"), dy = call.operand(1, "dy"),
               list = call.operand(2, "pairs");
  const Buffer d_kernel = call.result(0, "d_kernel");
  KernelGradient p{};
  static_cast<Contraction&>(p) = read_contraction(call, x, dy, d_kernel.item_shape(3)[0]);
  p.reversed = call.attribute("reversed", 0, 1);
  p.most_pairs = checked("pairs", list.item_shape(2)[0]);
  // The spare slots are shared among the items, and each should have some pairs to sum.
  constexpr int kLeastPairs = 128;
  const int64_t spare = call.attribute("spare_slots", 0, kMaxSlots) / std::max<int64_t>(p.items, 1);
  p.slots = p.taps + std::min<int64_t>(spare, p.most_pairs / kLeastPairs);
  p.x = x.view(p.dtype, {p.sources, p.in_channels()});
  p.dy = dy.view(p.dtype, {p.rows, p.out_channels()});
  p.pairs = aligned_view(list, {p.most_pairs, 2});
  p.starts = call.operand(3, "starts").view(DType::kInt32, {p.taps + 1});
  p.d_kernel = d_kernel.view(p.dtype, {p.taps, p.ins, p.out_channels()});
  if (p.d_kernel) kernel_gradient(device, call, p);
}

// The calls of batch norm begin with these operands: x, count.
Norm read_rows(const Call& call) { return read_rows(call, call.operand(0, "x"), 1); }

void moments(const Device& device, Call& call) {
  call.expect_slots(2, 2);
  Norm p = read_rows(call);
  p.mean = statistic(p, call.result(0, "mean")), p.var = statistic(p, call.result(1, "var"));
  if (p.mean) find_moments(device, call, p);
}

void norm_fwd(const Device& device, Call& call) {
  call.expect_slots(7, 1);
  Norm p = read_norm(call, read_rows(call), 2);
  p.y = call.result(0, "y").view(p.dtype, {p.rows, p.channels});
  if (p.y) normalise(device, call, p);
}

void norm_bwd(const Device& device, Call& call) {
  call.expect_slots(8, 6);
  Norm p = read_norm(call, read_rows(call), 2);
  const Shape matrix{p.rows, p.channels};
  p.has_own_moments = call.attribute("has_own_moments", 0, 1);
  p.y = call.operand(7, "dy").view(p.dtype, matrix);
  p.d_x = call.result(0, "d_x").optional_view(p.dtype, matrix);
  p.d_mean = statistic(p, call.result(1, "d_mean"));
  p.d_var = statistic(p, call.result(2, "d_var"));
  p.d_scale = parameter(p, call.result(3, "d_scale"));
  p.d_bias = parameter(p, call.result(4, "d_bias"));
  p.d_residual = call.result(5, "d_residual").optional_view(p.dtype, matrix);
  if (p.d_mean) normalise_backward(device, call, p);
}

JAXOPS_TARGET("jaxops_sparse_cells_v1", cells);
JAXOPS_TARGET("jaxops_sparse_table_v1", table);
JAXOPS_TARGET("jaxops_sparse_sites_v1", sites);
JAXOPS_TARGET("jaxops_sparse_merge_v1", merge);
JAXOPS_TARGET("jaxops_sparse_reverse_v1", reverse);
JAXOPS_TARGET("jaxops_sparse_pairs_v1", pairs);
JAXOPS_TARGET("jaxops_sparse_schedule_v1", schedule);
JAXOPS_TARGET("jaxops_sparse_reduce_v1", reduce);
JAXOPS_TARGET("jaxops_sparse_conv_v1", convolution);
JAXOPS_TARGET("jaxops_sparse_conv_kernel_gradient_v1", convolution_kernel_gradient);
JAXOPS_TARGET("jaxops_sparse_moments_v1", moments);
JAXOPS_TARGET("jaxops_sparse_norm_fwd_v1", norm_fwd);
JAXOPS_TARGET("jaxops_sparse_norm_bwd_v1", norm_bwd);

}  // namespace
}  // namespace jaxops::sparse
