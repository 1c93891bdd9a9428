// What the fused CRF's forward call saves for the backward one: the table that each step slices, in
// both lattices, and the voxels' states. The buffers' shapes say which of three plans Python chose.
//
//   - Nothing is saved, since no gradient is needed.
//   - The saved tables are *whole*: they have the lattice's capacity, and both passes work on them
//     in place. Two classes then save no states, which they can recompute from the tables.
//   - The saved tables have fewer rows, to bound the memory. An item whose vertices fit into those
//     has its tables copied there. For any other, the backward pass splats the states again.
#pragma once

#include "filtering/checks.h"
#include "filtering/crf/fused/stack.h"

namespace jaxops::filtering {

class Residuals {
 public:
  // find(name) gives the buffer of that name: a result in the forward call, or else an operand.
  template <typename Find>
  Residuals(const StepParams& p, const Find& find)
      : iterations_(p.iterations), is_binary_(p.is_binary()), unary_(p.unary) {
    const Buffer tables[] = {find("tables"), find("gaussian_tables")}, states = find("states");
    const bool has_tables = bool(tables[0]);
    require(has_tables == bool(tables[1]) && (has_tables || !states),
            "expected the tables of both lattices, or nothing saved");
    require(is_binary_ || has_tables == bool(states), "the states are missing");
    read_states(p, states);
    is_whole_ = has_tables && !(is_binary_ && states);
    for (int l = 0; l < kLattices && has_tables; ++l) {
      const int capacity = p.lattices[l].capacity, count = p.iterations + p.all_fields() - 1;
      rows_[l] = states ? positive("saved rows", tables[l].item_shape(3)[1], capacity) : capacity;
      is_whole_ &= rows_[l] == capacity;
      const Shape shape{count, rows_[l], Stack::row_bytes(p.width)};
      tables_[l] = {aligned(tables[l].view(DType::kUInt8, shape)), count, rows_[l], p.width};
    }
  }

  bool is_empty() const { return rows_[0] == 0; }
  bool is_whole() const { return is_whole_; }
  int rows(int l) const { return rows_[l]; }

  // The table of lattice l that a step slices, for steps from 1 on. The last step's is stored first
  // and any masses last. So the masses follow step 1's table, and step 0 splats both as two fields.
  Batched table(int l, int step) const { return tables_[l][iterations_ - step]; }
  Batched masses(int l) const { return tables_[l][iterations_]; }

  // Where a step saves its states, or absent if it does not.
  Batched stored_states(int step) const {
    if (!is_binary_) return states_[step];
    return step == 0 ? Batched{} : states_[step - 1];
  }
  // The states that a step had, or absent if they were not saved.
  Batched states(int step) const { return is_binary_ && step == 0 ? unary_ : stored_states(step); }

 private:
  // Two classes save neither the first step's logit difference, which is the unary term, nor the
  // last step's, from which no table is splatted.
  void read_states(const StepParams& p, const Buffer& states) {
    const int count = is_binary_ ? p.iterations - 1 : p.iterations + 1, rows = p.state_rows();
    const Batched view =
        is_binary_ ? states.optional_view(DType::kFloat32, {count, rows})
                   : aligned(states.optional_view(DType::kFloat32, {count, rows, p.width}));
    states_ = {view, count, rows, p.width};
  }

  int iterations_;
  bool is_binary_, is_whole_;
  Batched unary_;
  int rows_[kLattices] = {};
  Stack tables_[kLattices], states_;
};

}  // namespace jaxops::filtering
