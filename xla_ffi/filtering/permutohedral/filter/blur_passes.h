// The order of the passes that turn a splat into a blurred table.
#pragma once

#include "filtering/permutohedral/filter/params.h"

namespace jaxops::filtering {

// The backward pass applies the blur's transpose, which takes the axes in reverse.
enum class BlurOrder { kForward, kReversed };

// The passes ping-pong between two tables.
class BlurPasses {
 public:
  // Clears the first, which the splat goes to.
  BlurPasses(const Device& device, const FilterParams& p, const Batched& first,
             const Batched& second)
      : device_(device), p_(p), from_(first), to_(second) {
    clear(device, p, from_);
  }

  // Starts in whichever of the two makes the result land in `table`.
  static BlurPasses ending_in(const Device& device, const FilterParams& p, const Batched& table,
                              const Batched& spare) {
    const bool swaps = ceil_div(p.lattice.cloud.dims + 1, axes_per_pass(p.lattice)) % 2 == 1;
    return {device, p, swaps ? spare : table, swaps ? table : spare};
  }

  // Where the splat goes, and after `blur_all` the result.
  const Batched& table() const { return from_; }

  // The last pass writes to `last` if that is given, which must be a third table.
  void blur_all(BlurOrder order, const Batched& last = {}) {
    const int dims = p_.lattice.cloud.dims, per_pass = axes_per_pass(p_.lattice);
    const auto axis = [&](int step) {
      return step > dims ? kNoAxis : order == BlurOrder::kReversed ? dims - step : step;
    };
    for (int step = 0; step <= dims; step += per_pass, std::swap(from_, to_)) {
      if (last && step + per_pass > dims) to_ = last;
      blur(device_, p_, {axis(step), per_pass == 2 ? axis(step + 1) : kNoAxis}, from_, to_);
    }
  }

 private:
  // Two axes a pass save launches but cost loads, which pays while the lattice is small.
  static int axes_per_pass(const Lattice& lattice) {
    const bool is_small = lattice.cloud.items * lattice.cloud.tiling.points <= 1 << 22;
    return is_small && !lattice.is_one_way(lattice.capacity) ? 2 : 1;
  }

  const Device& device_;
  const FilterParams p_;
  Batched from_, to_;
};

}  // namespace jaxops::filtering
