// The FFI targets of the CRF of two classes.
#include "core/ffi/handler.h"

#include "filtering/crf/fused/params.h"
#include "filtering/permutohedral/arguments.h"
#include "filtering/permutohedral/filter/blur_passes.h"

namespace jaxops::filtering {
namespace {

constexpr int kUnarySlot = kLattices * kLatticeSlots, kMaxIterations = 1 << 10;
constexpr int64_t kFloatBytes = sizeof(float);

Batched read_pairs(const Sweep& p, const Buffer& buffer) {
  return aligned(buffer.view(DType::kFloat32, {p.lattices[0].cloud.tiling.points, 2}));
}

// Both calls begin with these operands: the two lattices, u, c. Only colours have origins.
Sweep read_sweep(Call& call, int origins_slot) {
  constexpr int kNoSlot = 30;
  Sweep p{};
  p.lattices[0] = read_lattice(call, {0, origins_slot, "capacity"}, false);
  p.lattices[1] = read_lattice(call, {kLatticeSlots, kNoSlot, "gaussian_capacity"}, false);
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

// A field is one float for each of `rows` vertices or points.
Batched scratch_fields(Call& call, int fields, int rows) {
  return scratch_items(call, {fields, rows, kFloatBytes});
}

Batched field(Batched fields, int index, int rows) {
  fields.data += int64_t{index} * rows * kFloatBytes;
  return fields;
}

Filtering fields_of(const Lattice& lattice, int fields) {
  Filtering p{};
  p.lattice = lattice;
  p.width = 1;
  p.channels = p.packs = fields;
  return p;
}

// What the forward call leaves for the backward one. All of it may be absent.
class Saved {
 public:
  // find(i, name) gives each lattice's tables, and then the leads.
  template <typename Find>
  Saved(const Sweep& p, const Find& find) : p_(p), points_(p.lattices[0].cloud.tiling.points) {
    const Buffer leads = find(kLattices, "leads");
    const bool has_tables = bool(find(0, "tables"));
    require(has_tables == bool(find(1, "tables")) && (has_tables || !leads),
            "expected the tables of both lattices, or nothing saved");
    is_whole_ = has_tables && !leads;
    leads_ = leads.optional_view(DType::kFloat32, {p.iterations - 1, points_});
    for (int l = 0; l < kLattices && has_tables; ++l) {
      const Buffer tables = find(l, "tables");
      const int capacity = p.lattices[l].capacity;
      rows_[l] = is_whole_ ? capacity : positive("saved rows", tables.item_shape(3)[1], capacity);
      tables_[l] = aligned(tables.view(DType::kUInt8, {p.iterations + 1, rows_[l], kFloatBytes}));
    }
  }

  // Whether the tables have their full capacity, so that the sweeps work on them in place.
  bool is_whole() const { return is_whole_; }
  int rows(int l) const { return rows_[l]; }
  bool has_leads() const { return bool(leads_); }

  // What a step slices. Step 0 slices nothing, and its place holds the masses.
  Batched table(int l, int step) const { return field(tables_[l], p_.iterations - step, rows_[l]); }
  Batched masses(int l) const { return table(l, 0); }
  // What a step splats.
  Batched leads(int step) const { return step == 0 ? p_.unary : field(leads_, step - 1, points_); }

  // Copies a field to or from the saved tables, in the items whose lattice fits into those.
  void copy(const Device& device, int l, const Batched& from, const Batched& to) const {
    if (rows_[l] == 0) return;
    Filtering small = fields_of(p_.lattices[l], 1);
    small.most_vertices = rows_[l];
    blur(device, small, {kNoAxis, kNoAxis}, from, to);
  }

 private:
  const Sweep& p_;
  const int points_;
  bool is_whole_;
  int rows_[kLattices] = {};
  Batched tables_[kLattices], leads_;
};

// Runs a sweep that splats, and blurs its fields. spread(l) gives each lattice's Spreading. If
// there is one field, its last pass writes to `ends`. Leaves the blurred tables in `ends`.
template <typename Spread>
void sweep_and_blur(const Device& device, Sweep& p, const Spread& spread,
                    Batched (&ends)[kLattices]) {
  Spreading spreadings[] = {spread(0), spread(1)};
  for (int l = 0; l < kLattices; ++l) p.targets[l] = spreadings[l].table();
  sweep(device, p);
  for (int l = 0; l < kLattices; ++l) {
    spreadings[l].blur_all(p.is_backward, p.fields == 1 ? ends[l] : Batched{});
    ends[l] = spreadings[l].table();
  }
}

// For one field, which goes to and fro between the two of `spare`.
Spreading within(const Device& device, const Filtering& one, const Batched& spare) {
  return {device, one, spare, field(spare, 1, one.lattice.capacity)};
}

// The forward sweep of one step, which leaves its tables in `ends`, and with two fields the masses
// after them. It skips each lattice that has no more vertices than `p.skips_up_to`.
void splat_step(const Device& device, Sweep& p, const Batched (&spares)[kLattices],
                Batched (&ends)[kLattices]) {
  const auto spread = [&](int l) {
    Filtering fields = fields_of(p.lattices[l], p.fields);
    fields.least_vertices = p.skips_up_to[l] + 1;
    return p.fields == 1 ? within(device, fields, spares[l])
                         : Spreading::ending_in(device, fields, ends[l], spares[l]);
  };
  sweep_and_blur(device, p, spread, ends);
}

// A further operand: origins? -> (result, each lattice's tables?, leads?)
void binary_fwd(const Device& device, Call& call) {
  call.expect_slots(kUnarySlot + 3, 2 + kLattices);
  Sweep p = read_sweep(call, kUnarySlot + 2);
  p.result = read_pairs(p, call.result(0, "result"));
  const Saved saved(p, [&](int i, const char* name) { return call.result(1 + i, name); });
  Batched spares[kLattices], working[kLattices], far_leads;
  for (int l = 0; l < kLattices; ++l) {
    const int capacity = p.lattices[l].capacity;
    spares[l] = scratch_fields(call, 2, capacity);
    if (!saved.is_whole()) working[l] = scratch_fields(call, 2, capacity);
    p.masses[l] = saved.is_whole() ? saved.masses(l) : field(working[l], 1, capacity);
  }
  if (!saved.is_whole() && !saved.has_leads())
    far_leads = scratch_fields(call, 1, p.lattices[0].cloud.tiling.points);
  if (call.items() == 0) return;

  for (; p.step < p.iterations; ++p.step) {
    p.fields = p.step == 0 ? 2 : 1;
    p.stores_all_leads = p.step > 0 && saved.has_leads();
    p.leads = p.stores_all_leads ? saved.leads(p.step) : far_leads;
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
    if (!saved.is_whole()) p.last_leads = p.step == 0 ? p.unary : p.leads;
  }
  p.fields = 0;
  sweep(device, p);
}

// Fills `values` with the tables that `p.step` slices, and the first time the field after them with
// the masses: small ones from what was saved, and large ones by a sweep on the saved leads.
void restore_tables(const Device& device, const Sweep& p, const Saved& saved,
                    const Batched (&spares)[kLattices]) {
  Sweep again = p;
  again.is_backward = false;
  again.step = 0, again.unary = saved.leads(p.step - 1);
  again.fields = p.step == p.iterations ? 2 : 1;
  Batched ends[kLattices];
  for (int l = 0; l < kLattices; ++l) again.skips_up_to[l] = saved.rows(l), ends[l] = p.values[l];
  splat_step(device, again, spares, ends);
  for (int l = 0; l < kLattices; ++l) {
    saved.copy(device, l, saved.table(l, p.step), p.values[l]);
    if (again.fields == 2) saved.copy(device, l, saved.masses(l), p.masses[l]);
  }
}

// Further operands: each lattice's tables, the cotangent, leads?, origins?
// -> (d_unary, sums, d_colours?)
void binary_bwd(const Device& device, Call& call) {
  constexpr int kTablesSlot = kUnarySlot + 2, kCotangentSlot = kTablesSlot + kLattices;
  call.expect_slots(kCotangentSlot + 3, 3);
  Sweep p = read_sweep(call, kCotangentSlot + 2);
  const Cloud& cloud = p.lattices[0].cloud;
  const Buffer sums = call.result(1, "sums");
  p.is_backward = true;
  p.result = read_pairs(p, call.operand(kCotangentSlot, "cotangent"));
  p.d_unary = call.result(0, "d_unary").view(DType::kFloat32, {cloud.tiling.points});
  p.parts = positive("the number of parts", sums.item_shape(2)[0], cloud.tiling.tiles);
  p.sums =
      sums.view(DType::kFloat32, {p.parts, kCoefficients + cloud.dims + p.lattices[1].cloud.dims});
  p.d_colour = call.result(2, "d_colours")
                   .optional_view(DType::kFloat32, {cloud.tiling.points, cloud.colours});
  p.with_features = call.attribute("with_features", bool(call.result(2, "d_colours")), 1);
  require(bool(call.operand(kTablesSlot, "tables")), "the tables are missing");
  const Saved saved(p, [&](int i, const char* name) {
    return call.operand(i < kLattices ? kTablesSlot + i : kCotangentSlot + 1, name);
  });
  p.carried = scratch_fields(call, kLattices, cloud.tiling.points);
  Batched spares[kLattices];
  for (int l = 0; l < kLattices; ++l) {
    const int capacity = p.lattices[l].capacity;
    spares[l] = scratch_fields(call, 2, capacity);
    // The blurred cotangent, and then any restored values and masses. Only step 1 blurs two
    // fields, and by then the values are no longer needed.
    p.d_tables[l] = scratch_fields(call, saved.is_whole() ? 2 : 3, capacity);
    p.values[l] = field(p.d_tables[l], 1, capacity);
    p.masses[l] = saved.is_whole() ? saved.masses(l) : field(p.d_tables[l], 2, capacity);
  }
  if (call.items() == 0) return;

  device.zero(p.sums.data, sums.bytes());
  const auto spread = [&](int l) {
    const Filtering fields = fields_of(p.lattices[l], p.fields);
    return p.fields == 1 ? within(device, fields, spares[l])
                         : Spreading(device, fields, spares[l], p.d_tables[l]);
  };
  for (p.step = p.iterations; p.step > 0; --p.step) {
    if (saved.is_whole()) {
      for (int l = 0; l < kLattices; ++l) p.values[l] = saved.table(l, p.step);
    } else {
      restore_tables(device, p, saved, spares);
      p.last_leads = saved.leads(p.step - 1);
    }
    p.fields = p.step == 1 && p.with_features ? 2 : 1;
    sweep_and_blur(device, p, spread, p.d_tables);
  }
  p.fields = 0;
  sweep(device, p);
}

JAXOPS_TARGET("jaxops_lattice_binary_fwd_v2", binary_fwd);
JAXOPS_TARGET("jaxops_lattice_binary_bwd_v2", binary_bwd);

// Version 1 is the case with no origins, in which whole tables are saved.
JAXOPS_TARGET("jaxops_lattice_binary_fwd_v1", binary_fwd);
JAXOPS_TARGET("jaxops_lattice_binary_bwd_v1", binary_bwd);

}  // namespace
}  // namespace jaxops::filtering
