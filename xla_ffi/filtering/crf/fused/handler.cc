// The FFI targets of the fused CRF. They run the steps of params.h, and the blurs between them.
#include "core/ffi/handler.h"

#include "filtering/crf/fused/arguments.h"
#include "filtering/crf/fused/residuals.h"
#include "filtering/permutohedral/filter/blur_passes.h"

namespace jaxops::filtering {
namespace {

void run_step(const Device& device, const StepParams& p) {
  (p.is_binary() ? run_binary_step : run_multiclass_step)(device, p);
}

// Scratch memory for `count` fields of lattice l.
Stack scratch_fields(Call& call, const StepParams& p, int l, std::string_view name, int count) {
  return Stack::in_scratch(call, name, count, p.lattices[l].capacity, p.width);
}

// What `blur` needs to know of so many fields of lattice l.
FilterParams blur_params(const StepParams& p, int l, int fields) {
  FilterParams blurred{};
  blurred.lattice = p.lattices[l];
  blurred.width = std::min(p.width, kPackClasses);
  blurred.row_vectors = p.width / blurred.width;
  blurred.channels = blurred.packs = fields;
  return blurred;
}

// Copies a field to or from a saved table that is not whole, in the items whose vertices fit in it.
// A blur along no axis is a copy.
void copy_if_small(const Device& device, const StepParams& p, const Residuals& saved, int l,
                   const Batched& from, const Batched& to) {
  FilterParams small = blur_params(p, l, 1);
  small.max_vertices = saved.rows(l);
  blur(device, small, {kNoAxis, kNoAxis}, from, to);
}

// Runs a step that splats, and blurs what it splatted. make_passes(l) gives the BlurPasses of each
// lattice. If there is one field, its last pass writes to `ends`. On return, `ends` are the blurred
// tables.
template <typename MakePasses>
void step_and_blur(const Device& device, StepParams& p, const MakePasses& make_passes,
                   Batched (&ends)[kLattices]) {
  BlurPasses passes[] = {make_passes(0), make_passes(1)};
  for (int l = 0; l < kLattices; ++l) p.targets[l] = passes[l].table();
  run_step(device, p);
  for (int l = 0; l < kLattices; ++l) {
    passes[l].blur_all(p.is_backward ? BlurOrder::kReversed : BlurOrder::kForward,
                       p.fields == 1 ? ends[l] : Batched{});
    ends[l] = passes[l].table();
  }
}

// A forward step, which leaves its blurred tables in `ends`, with any masses after them. The blur
// of one field ping-pongs between the two spares. That of two takes both spares as its other table.
void forward_step(const Device& device, StepParams& p, const Stack (&spares)[kLattices],
                  Batched (&ends)[kLattices]) {
  const auto make_passes = [&](int l) {
    FilterParams fields = blur_params(p, l, p.fields);
    fields.min_vertices = p.skips_up_to[l] + 1;
    return p.fields == 1 ? BlurPasses(device, fields, spares[l][0], spares[l][1])
                         : BlurPasses::ending_in(device, fields, ends[l], spares[l][0]);
  };
  step_and_blur(device, p, make_passes, ends);
}

// A backward step, which leaves its cotangents, blurred in reverse, in `p.d_tables`. Two fields
// come only from step 1. They may end in the spares, since no step splats after it.
void backward_step(const Device& device, StepParams& p, const Stack (&spares)[kLattices]) {
  const auto make_passes = [&](int l) {
    return BlurPasses(device, blur_params(p, l, p.fields), spares[l][0],
                      p.fields == 1 ? spares[l][1] : p.d_tables[l]);
  };
  step_and_blur(device, p, make_passes, p.d_tables);
}

void fused_crf_fwd(const Device& device, Call& call) {
  call.declare(crf_operand_names({"origins", "compatibility"}),
               {"result", "tables", "gaussian_tables", "states"});
  StepParams p = read_step_params(call, call.result("result"));
  const Residuals saved(p, [&](const char* name) { return call.result(name); });
  // What is not saved in place has one copy in the scratch memory, which each step overwrites.
  Stack spares[kLattices], working[kLattices], working_states;
  for (int l = 0; l < kLattices; ++l) {
    spares[l] = scratch_fields(call, p, l, "spare_tables", 2);
    if (!saved.is_whole()) working[l] = scratch_fields(call, p, l, "tables", p.all_fields());
    p.masses[l] = saved.is_whole() ? saved.masses(l) : working[l][1];
  }
  if (saved.is_empty())
    working_states = Stack::in_scratch(call, "states", 1, p.state_rows(), p.width);
  if (call.items() == 0) return;

  for (;; ++p.step) {
    p.stores_all_states = bool(saved.stored_states(p.step));
    p.states = p.stores_all_states ? saved.stored_states(p.step) : working_states[0];
    if (p.step == p.iterations) break;
    p.fields = p.step == 0 ? p.all_fields() : 1;
    Batched ends[kLattices];
    for (int l = 0; l < kLattices; ++l)
      ends[l] = saved.is_whole() ? saved.table(l, p.step + 1) : working[l][0];
    forward_step(device, p, spares, ends);
    for (int l = 0; l < kLattices; ++l) {
      p.values[l] = ends[l];
      if (saved.is_whole() || saved.is_empty()) continue;
      copy_if_small(device, p, saved, l, p.values[l], saved.table(l, p.step + 1));
      if (p.fields == 2) copy_if_small(device, p, saved, l, p.masses[l], saved.masses(l));
    }
    // The first logit difference is the unary term, so step 0 does not store it.
    p.last_states = p.is_binary() && p.step == 0 ? p.unary : p.states;
  }
  p.fields = 0;
  run_step(device, p);
}

// Fills `p.values` with the tables that `p.step` slices, and the first time `p.masses` too. Items
// whose tables were saved copy them. The others repeat the splat and the blur of the step before,
// as a step 0 that starts from that step's saved states.
void restore_tables(const Device& device, const StepParams& p, const Residuals& saved,
                    const Stack (&spares)[kLattices]) {
  StepParams repeat = p;
  repeat.is_backward = false;
  repeat.is_repeat = true;
  repeat.step = 0;
  (p.is_binary() ? repeat.unary : repeat.states) = saved.states(p.step - 1);
  repeat.fields = p.step == p.iterations ? p.all_fields() : 1;
  for (int l = 0; l < kLattices; ++l) repeat.skips_up_to[l] = saved.rows(l);
  Batched ends[] = {p.values[0], p.values[1]};
  forward_step(device, repeat, spares, ends);
  for (int l = 0; l < kLattices; ++l) {
    copy_if_small(device, p, saved, l, saved.table(l, p.step), p.values[l]);
    if (repeat.fields == 2) copy_if_small(device, p, saved, l, saved.masses(l), p.masses[l]);
  }
}

// One factor of the gradient of M, for every iteration.
Stack read_factor(const StepParams& p, const Buffer& buffer) {
  require(!buffer || !p.is_binary(), "two classes have no compatibility to differentiate");
  const Shape shape{p.iterations, p.state_rows(), p.width};
  return {aligned(buffer.optional_view(DType::kFloat32, shape)), p.iterations, p.state_rows(),
          p.width};
}

void fused_crf_bwd(const Device& device, Call& call) {
  call.declare(crf_operand_names({"tables", "gaussian_tables", "cotangent", "states", "origins",
                                  "compatibility"}),
               {"d_unary", "sums", "d_colours", "messages", "d_logits"});
  StepParams p = read_step_params(call, call.operand("cotangent"));
  read_gradients(call, p);
  const Stack messages = read_factor(p, call.result("messages")),
              d_logits = read_factor(p, call.result("d_logits"));
  const Residuals saved(p, [&](const char* name) { return call.operand(name); });
  require(!saved.is_empty(), "the tables are missing");
  p.carried = Stack::in_scratch(call, "carried", kLattices, p.state_rows(), p.width)[0];
  Stack spares[kLattices];
  for (int l = 0; l < kLattices; ++l) {
    spares[l] = scratch_fields(call, p, l, "spare_tables", 2);
    // The blurred cotangent, and then any restored values and masses. The cotangent of the masses
    // takes the place of the values, since it comes after the last step that reads them.
    const Stack working = scratch_fields(call, p, l, "tables", p.all_fields() + !saved.is_whole());
    p.d_tables[l] = working[0];
    p.values[l] = working[1];
    p.masses[l] = saved.is_whole() ? saved.masses(l) : working[2];
  }
  if (call.items() == 0) return;

  device.zero(p.sums.data, call.result("sums").bytes());
  for (p.step = p.iterations; p.step > 0; --p.step) {
    p.states = saved.stored_states(p.step);
    if (saved.is_whole()) {
      for (int l = 0; l < kLattices; ++l) p.values[l] = saved.table(l, p.step);
    } else {
      restore_tables(device, p, saved, spares);
    }
    p.last_states = saved.states(p.step - 1);
    p.messages = messages[p.step - 1];
    p.d_logits = d_logits[p.step - 1];
    p.fields = p.step == 1 && p.with_features ? p.all_fields() : 1;
    backward_step(device, p, spares);
  }
  p.states = saved.stored_states(0);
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
