// The FFI targets of the fused CRF. They run the steps, and the blurs between them.
#include "core/ffi/handler.h"

#include "filtering/checks.h"
#include "filtering/crf/fused/params.h"
#include "filtering/permutohedral/arguments.h"
#include "filtering/permutohedral/filter/blur_passes.h"

namespace jaxops::filtering {
namespace {

constexpr int kMaxIterations = 1 << 10;
constexpr const char* kTables[kLattices] = {"tables", "gaussian_tables"};
constexpr int64_t kFloatBytes = sizeof(float);

// The result, or its cotangent.
Batched read_classes(const StepParams& p, const Buffer& buffer) {
  return aligned(buffer.view(DType::kFloat32, {p.lattices[0].cloud.tiling.points, p.classes}));
}

// The unary term, or its gradient.
Batched read_unary(const StepParams& p, const Buffer& buffer) {
  if (!p.is_binary()) return read_classes(p, buffer);
  return buffer.view(DType::kFloat32, {p.lattices[0].cloud.tiling.points});
}

// Both targets begin with these operands, and go on with `others`.
Call::Names operand_names(std::initializer_list<std::string_view> others) {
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

// `by_class` is the result or its cotangent.
StepParams read_params(Call& call, const Buffer& by_class) {
  StepParams p{};
  p.classes = bounded("the number of classes", by_class.item_shape(2)[1], 2, kMaxClasses);
  p.width = p.is_binary() ? 1 : round_up(p.classes, kPackClasses);
  const LatticeForm form = p.is_binary() ? LatticeForm::kUnsorted : LatticeForm::kSorted;
  p.lattices[0] = read_lattice(call, form);
  p.lattices[1] = read_lattice(call, form, "gaussian_");
  const Cloud &bilateral = p.lattices[0].cloud, &gaussian = p.lattices[1].cloud;
  require(bilateral.scales.dtype == DType::kFloat32 && gaussian.scales.dtype == DType::kFloat32,
          "expected float32 scales");
  require(gaussian.dims >= 2 && gaussian.colours == 0 && bilateral.first_colour == gaussian.dims,
          "expected two or three axes, before any colours");
  positive("the number of colours", bilateral.colours, 3);
  p.iterations = call.attribute("iterations", 1, kMaxIterations);
  p.softmax = call.attribute("softmax", 0, 1);
  const int most_rows = std::max({p.state_rows(), p.lattices[0].capacity, p.lattices[1].capacity});
  positive("the elements of a table or of the states", int64_t{most_rows} * p.width, INT32_MAX);
  p.unary = read_unary(p, call.operand("unary"));
  p.result = read_classes(p, by_class);
  read_couplings(call, p);
#ifndef JAXOPS_CUDA_MODULE
  for (int l = 0; l < kLattices && p.is_binary(); ++l) {
    p.segment_sums[l] = call.scratch<float>(
        "segment_sums", product({call.items(), bilateral.tiling.tiles, p.lattices[l].entries, 2}));
  }
#endif
  return p;
}

void run_step(const Device& device, const StepParams& p) {
  (p.is_binary() ? run_binary_step : run_multiclass_step)(device, p);
}

// The values, and the masses if they are a field of their own.
int all_fields(const StepParams& p) { return p.is_binary() ? 2 : 1; }

// A field is one row for each of `rows` vertices or voxels.
Batched scratch_fields(Call& call, const StepParams& p, std::string_view name, int fields,
                       int rows) {
  return scratch_items(call, name, {fields, rows, p.width * kFloatBytes});
}

Batched field(const StepParams& p, Batched fields, int index, int rows) {
  if (fields) fields.data += int64_t{index} * rows * p.width * kFloatBytes;
  return fields;
}

// For blurring so many fields of lattice l.
FilterParams fields_of(const StepParams& p, int l, int fields) {
  FilterParams blurred{};
  blurred.lattice = p.lattices[l];
  blurred.width = std::min(p.width, kPackClasses);
  blurred.row_vectors = p.width / blurred.width;
  blurred.channels = blurred.packs = fields;
  return blurred;
}

// What the forward call leaves for the backward one. All of it may be absent.
class Saved {
 public:
  // find(name) gives the buffer of that name.
  template <typename Find>
  Saved(const StepParams& p, const Find& find) : p_(p) {
    const Buffer states = find("states");
    const bool has_tables = bool(find(kTables[0]));
    require(has_tables == bool(find(kTables[1])) && (has_tables || !states),
            "expected the tables of both lattices, or nothing saved");
    require(p.is_binary() || has_tables == bool(states), "the states are missing");
    states_ = p.is_binary()
                  ? states.optional_view(DType::kFloat32, {p.iterations - 1, p.state_rows()})
                  : aligned(states.optional_view(DType::kFloat32,
                                                 {p.iterations + 1, p.state_rows(), p.width}));
    is_whole_ = has_tables && !(p.is_binary() && states);
    for (int l = 0; l < kLattices && has_tables; ++l) {
      const Buffer tables = find(kTables[l]);
      const int capacity = p.lattices[l].capacity;
      rows_[l] = states ? positive("saved rows", tables.item_shape(3)[1], capacity) : capacity;
      is_whole_ &= rows_[l] == capacity;
      const Shape shape{p.iterations + all_fields(p) - 1, rows_[l], p.width * kFloatBytes};
      tables_[l] = aligned(tables.view(DType::kUInt8, shape));
    }
  }

  bool is_empty() const { return rows_[0] == 0; }
  // Whether the tables have their full capacity, so that the steps work on them in place.
  bool is_whole() const { return is_whole_; }
  int rows(int l) const { return rows_[l]; }

  // What a step slices. Step 0 slices nothing, and its place holds any masses.
  Batched table(int l, int step) const {
    return field(p_, tables_[l], p_.iterations - step, rows_[l]);
  }
  Batched masses(int l) const { return table(l, 0); }

  // With two classes, the backward pass recomputes the states, so they serve only to restore a
  // table. The first is the unary term, and the last is not needed.
  bool keeps_states(int step) const {
    return states_ && (!p_.is_binary() || (0 < step && step < p_.iterations));
  }
  Batched states(int step) const {
    if (!p_.is_binary()) return field(p_, states_, step, p_.state_rows());
    return step == 0 ? p_.unary : field(p_, states_, step - 1, p_.state_rows());
  }

  // Copies a field to or from the saved tables, in the items whose lattice fits into those.
  void copy(const Device& device, int l, const Batched& from, const Batched& to) const {
    if (is_empty()) return;
    FilterParams small = fields_of(p_, l, 1);
    small.max_vertices = rows_[l];
    blur(device, small, {kNoAxis, kNoAxis}, from, to);
  }

 private:
  const StepParams& p_;
  bool is_whole_;
  int rows_[kLattices] = {};
  Batched tables_[kLattices], states_;
};

// Runs a step that splats, and blurs its fields. blur_passes(l) gives each lattice's BlurPasses. If
// there is one field, its last pass writes to `ends`. On return, `ends` are the blurred tables.
template <typename MakeBlurPasses>
void step_and_blur(const Device& device, StepParams& p, const MakeBlurPasses& blur_passes,
                   Batched (&ends)[kLattices]) {
  BlurPasses passes[] = {blur_passes(0), blur_passes(1)};
  for (int l = 0; l < kLattices; ++l) p.targets[l] = passes[l].table();
  run_step(device, p);
  for (int l = 0; l < kLattices; ++l) {
    passes[l].blur_all(p.is_backward ? BlurOrder::kReversed : BlurOrder::kForward,
                       p.fields == 1 ? ends[l] : Batched{});
    ends[l] = passes[l].table();
  }
}

// For one field, which ping-pongs between the two of `spare`.
BlurPasses within(const Device& device, const StepParams& p, const FilterParams& one,
                  const Batched& spare) {
  return {device, one, spare, field(p, spare, 1, one.lattice.capacity)};
}

// One forward step, which leaves its tables in `ends`, and with two fields the masses
// after them. It skips each lattice that has no more vertices than `p.skips_up_to`.
void splat_step(const Device& device, StepParams& p, const Batched (&spares)[kLattices],
                Batched (&ends)[kLattices]) {
  const auto blur_passes = [&](int l) {
    FilterParams fields = fields_of(p, l, p.fields);
    fields.min_vertices = p.skips_up_to[l] + 1;
    return p.fields == 1 ? within(device, p, fields, spares[l])
                         : BlurPasses::ending_in(device, fields, ends[l], spares[l]);
  };
  step_and_blur(device, p, blur_passes, ends);
}

void fused_crf_fwd(const Device& device, Call& call) {
  call.declare(operand_names({"origins", "compatibility"}),
               {"result", "tables", "gaussian_tables", "states"});
  StepParams p = read_params(call, call.result("result"));
  const Saved saved(p, [&](const char* name) { return call.result(name); });
  Batched spares[kLattices], working[kLattices], working_states;
  for (int l = 0; l < kLattices; ++l) {
    const int capacity = p.lattices[l].capacity;
    spares[l] = scratch_fields(call, p, "spare_tables", 2, capacity);
    if (!saved.is_whole()) working[l] = scratch_fields(call, p, "tables", all_fields(p), capacity);
    if (p.is_binary())
      p.masses[l] = saved.is_whole() ? saved.masses(l) : field(p, working[l], 1, capacity);
  }
  if (saved.is_empty()) working_states = scratch_fields(call, p, "states", 1, p.state_rows());
  if (call.items() == 0) return;

  for (;; ++p.step) {
    p.stores_all_states = saved.keeps_states(p.step);
    p.states = p.stores_all_states ? saved.states(p.step) : working_states;
    if (p.step == p.iterations) break;
    p.fields = p.step == 0 ? all_fields(p) : 1;
    Batched ends[kLattices];
    for (int l = 0; l < kLattices; ++l)
      ends[l] = saved.is_whole() ? saved.table(l, p.step + 1) : working[l];
    splat_step(device, p, spares, ends);
    for (int l = 0; l < kLattices; ++l) {
      p.values[l] = ends[l];
      if (saved.is_whole()) continue;
      saved.copy(device, l, p.values[l], saved.table(l, p.step + 1));
      if (p.fields == 2) saved.copy(device, l, p.masses[l], saved.masses(l));
    }
    p.last_states = p.is_binary() && p.step == 0 && !saved.is_whole() ? p.unary : p.states;
  }
  p.fields = 0;
  run_step(device, p);
}

// Fills `values` with the tables that `p.step` slices, and the first time any masses after them:
// small ones from what was saved, and large ones by a step on the saved states.
void restore_tables(const Device& device, const StepParams& p, const Saved& saved,
                    const Batched (&spares)[kLattices]) {
  StepParams again = p;
  again.is_backward = false, again.is_repeat = true, again.step = 0;
  (p.is_binary() ? again.unary : again.states) = saved.states(p.step - 1);
  again.fields = p.step == p.iterations ? all_fields(p) : 1;
  Batched ends[kLattices];
  for (int l = 0; l < kLattices; ++l) again.skips_up_to[l] = saved.rows(l), ends[l] = p.values[l];
  splat_step(device, again, spares, ends);
  for (int l = 0; l < kLattices; ++l) {
    saved.copy(device, l, saved.table(l, p.step), p.values[l]);
    if (again.fields == 2) saved.copy(device, l, saved.masses(l), p.masses[l]);
  }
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

// One factor of the gradient of M, for every iteration.
Batched read_factor(const StepParams& p, const Buffer& buffer) {
  require(!buffer || !p.is_binary(), "two classes have no compatibility to differentiate");
  return aligned(buffer.optional_view(DType::kFloat32, {p.iterations, p.state_rows(), p.width}));
}

void fused_crf_bwd(const Device& device, Call& call) {
  call.declare(operand_names({"tables", "gaussian_tables", "cotangent", "states", "origins",
                              "compatibility"}),
               {"d_unary", "sums", "d_colours", "messages", "d_logits"});
  StepParams p = read_params(call, call.operand("cotangent"));
  read_gradients(call, p);
  const Batched messages = read_factor(p, call.result("messages")),
                d_logits = read_factor(p, call.result("d_logits"));
  const Saved saved(p, [&](const char* name) { return call.operand(name); });
  require(!saved.is_empty(), "the tables are missing");
  p.carried = scratch_fields(call, p, "carried", kLattices, p.state_rows());
  Batched spares[kLattices];
  for (int l = 0; l < kLattices; ++l) {
    const int capacity = p.lattices[l].capacity;
    spares[l] = scratch_fields(call, p, "spare_tables", 2, capacity);
    // The blurred cotangent, and then any restored values and masses. Only step 1 blurs two
    // fields, and by then the values are no longer needed.
    p.d_tables[l] = scratch_fields(call, p, "tables", all_fields(p) + !saved.is_whole(), capacity);
    if (saved.is_whole()) {
      if (p.is_binary()) p.masses[l] = saved.masses(l);
    } else {
      p.values[l] = field(p, p.d_tables[l], 1, capacity);
      if (p.is_binary()) p.masses[l] = field(p, p.d_tables[l], 2, capacity);
    }
  }
  if (call.items() == 0) return;

  device.zero(p.sums.data, call.result("sums").bytes());
  const auto blur_passes = [&](int l) {
    const FilterParams fields = fields_of(p, l, p.fields);
    return p.fields == 1 ? within(device, p, fields, spares[l])
                         : BlurPasses(device, fields, spares[l], p.d_tables[l]);
  };
  for (p.step = p.iterations;; --p.step) {
    if (!p.is_binary()) p.states = saved.states(p.step);
    if (p.step == 0) break;
    if (saved.is_whole()) {
      for (int l = 0; l < kLattices; ++l) p.values[l] = saved.table(l, p.step);
    } else {
      restore_tables(device, p, saved, spares);
    }
    if (!p.is_binary() || !saved.is_whole()) p.last_states = saved.states(p.step - 1);
    p.messages = field(p, messages, p.step - 1, p.state_rows());
    p.d_logits = field(p, d_logits, p.step - 1, p.state_rows());
    p.fields = p.step == 1 && p.with_features ? all_fields(p) : 1;
    step_and_blur(device, p, blur_passes, p.d_tables);
  }
  p.fields = 0;
  run_step(device, p);
}

JAXOPS_TARGET("jaxops_lattice_crf_fwd_v2", fused_crf_fwd);
JAXOPS_TARGET("jaxops_lattice_crf_bwd_v2", fused_crf_bwd);

// Version 1 is the case of two classes, with no origins, in which whole tables are saved.
JAXOPS_TARGET("jaxops_lattice_binary_fwd_v1", fused_crf_fwd);
JAXOPS_TARGET("jaxops_lattice_binary_bwd_v1", fused_crf_bwd);

}  // namespace
}  // namespace jaxops::filtering
