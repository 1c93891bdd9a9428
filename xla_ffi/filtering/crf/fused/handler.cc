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

Batched read_pairs(const StepParams& p, const Buffer& buffer) {
  return aligned(buffer.view(DType::kFloat32, {p.lattices[0].cloud.tiling.points, 2}));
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

StepParams read_params(Call& call) {
  StepParams p{};
  p.lattices[0] = read_lattice(call, LatticeForm::kUnsorted);
  p.lattices[1] = read_lattice(call, LatticeForm::kUnsorted, "gaussian_");
  const Cloud &bilateral = p.lattices[0].cloud, &gaussian = p.lattices[1].cloud;
  require(bilateral.scales.dtype == DType::kFloat32 && gaussian.scales.dtype == DType::kFloat32,
          "expected float32 scales");
  require(gaussian.dims >= 2 && gaussian.colours == 0 && bilateral.first_colour == gaussian.dims,
          "expected two or three axes, before any colours");
  positive("the number of colours", bilateral.colours, 3);
  p.iterations = call.attribute("iterations", 1, kMaxIterations);
  p.softmax = call.attribute("softmax", 0, 1);
  p.unary = call.operand("unary").view(DType::kFloat32, {bilateral.tiling.points});
  p.coefficients = call.operand("coefficients").view(DType::kFloat32, {kCoefficients});
#ifndef JAXOPS_CUDA_MODULE
  for (int l = 0; l < kLattices; ++l) {
    p.segment_sums[l] = call.scratch<float>(
        "segment_sums", product({call.items(), bilateral.tiling.tiles, p.lattices[l].entries, 2}));
  }
#endif
  return p;
}

// A field is one float for each of `rows` vertices or points.
Batched scratch_fields(Call& call, std::string_view name, int fields, int rows) {
  return scratch_items(call, name, {fields, rows, kFloatBytes});
}

Batched field(Batched fields, int index, int rows) {
  fields.data += int64_t{index} * rows * kFloatBytes;
  return fields;
}

FilterParams fields_of(const Lattice& lattice, int fields) {
  FilterParams p{};
  p.lattice = lattice;
  p.width = 1;
  p.channels = p.packs = fields;
  return p;
}

// What the forward call leaves for the backward one. All of it may be absent.
class Saved {
 public:
  // find(name) gives the buffer of that name.
  template <typename Find>
  Saved(const StepParams& p, const Find& find) : p_(p), points_(p.lattices[0].cloud.tiling.points) {
    const Buffer differences = find("logit_differences");
    const bool has_tables = bool(find(kTables[0]));
    require(has_tables == bool(find(kTables[1])) && (has_tables || !differences),
            "expected the tables of both lattices, or nothing saved");
    is_whole_ = has_tables && !differences;
    differences_ = differences.optional_view(DType::kFloat32, {p.iterations - 1, points_});
    for (int l = 0; l < kLattices && has_tables; ++l) {
      const Buffer tables = find(kTables[l]);
      const int capacity = p.lattices[l].capacity;
      rows_[l] = is_whole_ ? capacity : positive("saved rows", tables.item_shape(3)[1], capacity);
      tables_[l] = aligned(tables.view(DType::kUInt8, {p.iterations + 1, rows_[l], kFloatBytes}));
    }
  }

  // Whether the tables have their full capacity, so that the steps work on them in place.
  bool is_whole() const { return is_whole_; }
  int rows(int l) const { return rows_[l]; }
  bool has_differences() const { return bool(differences_); }

  // What a step slices. Step 0 slices nothing, and its place holds the masses.
  Batched table(int l, int step) const { return field(tables_[l], p_.iterations - step, rows_[l]); }
  Batched masses(int l) const { return table(l, 0); }
  // What a step splats.
  Batched differences(int step) const {
    return step == 0 ? p_.unary : field(differences_, step - 1, points_);
  }

  // Copies a field to or from the saved tables, in the items whose lattice fits into those.
  void copy(const Device& device, int l, const Batched& from, const Batched& to) const {
    if (rows_[l] == 0) return;
    FilterParams small = fields_of(p_.lattices[l], 1);
    small.max_vertices = rows_[l];
    blur(device, small, {kNoAxis, kNoAxis}, from, to);
  }

 private:
  const StepParams& p_;
  const int points_;
  bool is_whole_;
  int rows_[kLattices] = {};
  Batched tables_[kLattices], differences_;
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
BlurPasses within(const Device& device, const FilterParams& one, const Batched& spare) {
  return {device, one, spare, field(spare, 1, one.lattice.capacity)};
}

// One forward step, which leaves its tables in `ends`, and with two fields the masses
// after them. It skips each lattice that has no more vertices than `p.skips_up_to`.
void splat_step(const Device& device, StepParams& p, const Batched (&spares)[kLattices],
                Batched (&ends)[kLattices]) {
  const auto blur_passes = [&](int l) {
    FilterParams fields = fields_of(p.lattices[l], p.fields);
    fields.min_vertices = p.skips_up_to[l] + 1;
    return p.fields == 1 ? within(device, fields, spares[l])
                         : BlurPasses::ending_in(device, fields, ends[l], spares[l]);
  };
  step_and_blur(device, p, blur_passes, ends);
}

void fused_crf_fwd(const Device& device, Call& call) {
  call.declare(operand_names({"origins"}),
               {"result", "tables", "gaussian_tables", "logit_differences"});
  StepParams p = read_params(call);
  p.result = read_pairs(p, call.result("result"));
  const Saved saved(p, [&](const char* name) { return call.result(name); });
  Batched spares[kLattices], working[kLattices], far_differences;
  for (int l = 0; l < kLattices; ++l) {
    const int capacity = p.lattices[l].capacity;
    spares[l] = scratch_fields(call, "spare_tables", 2, capacity);
    if (!saved.is_whole()) working[l] = scratch_fields(call, "tables", 2, capacity);
    p.masses[l] = saved.is_whole() ? saved.masses(l) : field(working[l], 1, capacity);
  }
  if (!saved.is_whole() && !saved.has_differences())
    far_differences =
        scratch_fields(call, "logit_differences", 1, p.lattices[0].cloud.tiling.points);
  if (call.items() == 0) return;

  for (; p.step < p.iterations; ++p.step) {
    p.fields = p.step == 0 ? 2 : 1;
    p.stores_all_differences = p.step > 0 && saved.has_differences();
    p.differences = p.stores_all_differences ? saved.differences(p.step) : far_differences;
    Batched ends[kLattices];
    for (int l = 0; l < kLattices; ++l)
      ends[l] = saved.is_whole() ? saved.table(l, p.step + 1) : working[l];
    splat_step(device, p, spares, ends);
    for (int l = 0; l < kLattices; ++l) {
      p.values[l] = ends[l];
      if (saved.is_whole()) continue;
      saved.copy(device, l, p.values[l], saved.table(l, p.step + 1));
      if (p.step == 0) saved.copy(device, l, p.masses[l], saved.masses(l));
    }
    if (!saved.is_whole()) p.last_differences = p.step == 0 ? p.unary : p.differences;
  }
  p.fields = 0;
  run_step(device, p);
}

// Fills `values` with the tables that `p.step` slices, and the first time the field after them with
// the masses: small ones from what was saved, and large ones by a step on the saved logit
// differences.
void restore_tables(const Device& device, const StepParams& p, const Saved& saved,
                    const Batched (&spares)[kLattices]) {
  StepParams again = p;
  again.is_backward = false;
  again.step = 0, again.unary = saved.differences(p.step - 1);
  again.fields = p.step == p.iterations ? 2 : 1;
  Batched ends[kLattices];
  for (int l = 0; l < kLattices; ++l) again.skips_up_to[l] = saved.rows(l), ends[l] = p.values[l];
  splat_step(device, again, spares, ends);
  for (int l = 0; l < kLattices; ++l) {
    saved.copy(device, l, saved.table(l, p.step), p.values[l]);
    if (again.fields == 2) saved.copy(device, l, saved.masses(l), p.masses[l]);
  }
}

void fused_crf_bwd(const Device& device, Call& call) {
  call.declare(
      operand_names({"tables", "gaussian_tables", "cotangent", "logit_differences", "origins"}),
      {"d_unary", "sums", "d_colours"});
  StepParams p = read_params(call);
  const Cloud& cloud = p.lattices[0].cloud;
  const Buffer sums = call.result("sums");
  p.is_backward = true;
  p.result = read_pairs(p, call.operand("cotangent"));
  p.d_unary = call.result("d_unary").view(DType::kFloat32, {cloud.tiling.points});
  p.parts = positive("the number of parts", sums.item_shape(2)[0], cloud.tiling.tiles);
  p.sums =
      sums.view(DType::kFloat32, {p.parts, kCoefficients + cloud.dims + p.lattices[1].cloud.dims});
  p.d_colour =
      call.result("d_colours").optional_view(DType::kFloat32, {cloud.tiling.points, cloud.colours});
  p.with_features = call.attribute("with_features", bool(call.result("d_colours")), 1);
  require(bool(call.operand("tables")), "the tables are missing");
  const Saved saved(p, [&](const char* name) { return call.operand(name); });
  p.d_masses_so_far = scratch_fields(call, "d_masses", kLattices, cloud.tiling.points);
  Batched spares[kLattices];
  for (int l = 0; l < kLattices; ++l) {
    const int capacity = p.lattices[l].capacity;
    spares[l] = scratch_fields(call, "spare_tables", 2, capacity);
    // The blurred cotangent, and then any restored values and masses. Only step 1 blurs two
    // fields, and by then the values are no longer needed.
    p.d_tables[l] = scratch_fields(call, "tables", saved.is_whole() ? 2 : 3, capacity);
    p.values[l] = field(p.d_tables[l], 1, capacity);
    p.masses[l] = saved.is_whole() ? saved.masses(l) : field(p.d_tables[l], 2, capacity);
  }
  if (call.items() == 0) return;

  device.zero(p.sums.data, sums.bytes());
  const auto blur_passes = [&](int l) {
    const FilterParams fields = fields_of(p.lattices[l], p.fields);
    return p.fields == 1 ? within(device, fields, spares[l])
                         : BlurPasses(device, fields, spares[l], p.d_tables[l]);
  };
  for (p.step = p.iterations; p.step > 0; --p.step) {
    if (saved.is_whole()) {
      for (int l = 0; l < kLattices; ++l) p.values[l] = saved.table(l, p.step);
    } else {
      restore_tables(device, p, saved, spares);
      p.last_differences = saved.differences(p.step - 1);
    }
    p.fields = p.step == 1 && p.with_features ? 2 : 1;
    step_and_blur(device, p, blur_passes, p.d_tables);
  }
  p.fields = 0;
  run_step(device, p);
}

JAXOPS_TARGET("jaxops_lattice_binary_fwd_v2", fused_crf_fwd);
JAXOPS_TARGET("jaxops_lattice_binary_bwd_v2", fused_crf_bwd);

// Version 1 is the case with no origins, in which whole tables are saved.
JAXOPS_TARGET("jaxops_lattice_binary_fwd_v1", fused_crf_fwd);
JAXOPS_TARGET("jaxops_lattice_binary_bwd_v1", fused_crf_bwd);

}  // namespace
}  // namespace jaxops::filtering
