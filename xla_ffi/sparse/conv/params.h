// A convolution over a table, and the gradient of its kernel over a list of pairs.
#pragma once

#include "sparse/maps/params.h"
#include "sparse/norm/params.h"

namespace jaxops::sparse {

// What both calls have. Widths are those of one group.
struct Contraction {
  int64_t items;
  DType dtype;
  int taps, groups, ins, outs;
  int sources, rows;
  bool tensor_cores;  // whether they may be used

  JAXOPS_HD int in_channels() const { return groups * ins; }
  JAXOPS_HD int out_channels() const { return groups * outs; }
};

// y[row] = bias + the sum over taps of x[table[row, tap]] @ weights[tap], for rows below `count`.
struct Convolution : Contraction {
  bool flipped;     // the table's columns are the kernel's taps in reverse
  bool transposed;  // the kernel is that of a convolution from y to x
  Batched x, kernel, bias, table, count;
  Batched order;  // of the rows, for speed only
  Batched y;

  // Items that share their kernel share its rearranged copy.
  int64_t items_per_kernel;
  int64_t kernels() const { return items / items_per_kernel; }

  JAXOPS_HD int64_t weight_index(int tap, int group, int in, int out) const {
    const int64_t own = flipped ? taps - 1 - tap : tap;
    return transposed ? ((own * outs + out) * groups + group) * ins + in
                      : ((own * ins + in) * groups + group) * outs + out;
  }

  // Zero beyond a group's widths.
  template <typename T>
  JAXOPS_HD Accumulator<T> weight(int64_t copy, int tap, int group, int in, int out) const {
    if (in >= ins || out >= outs) return 0;
    return widen(kernel.item<const T>(copy * items_per_kernel)[weight_index(tap, group, in, out)]);
  }

  JAXOPS_HD int live_rows(int64_t item) const {
    return std::min(std::max(read_only(count.item<const int>(item)), 0), int{rows});
  }
};

// The pairs of a tap that one slot sums: steps `part`, `part + parts`, and so on.
struct Share {
  int begin, end, part, parts;
};

// d_kernel[tap] = the sum over the tap's pairs of outer(x[source], dy[row]).
//
// Each tap gets slots in proportion to its pairs, and each slot makes a partial sum. These are
// added in order, so the result repeats. Slots take turns along their tap's pairs: all of them then
// pass through the rows at one pace, and share them in the cache.
struct KernelGradient : Contraction {
  bool reversed;  // a pair's source is a row of dy, and its row one of x
  int most_pairs, slots;
  Batched x, dy, pairs, starts, d_kernel;

  JAXOPS_HD int start(int64_t item, int tap) const {
    const int* const own = starts.item<const int>(item);
    const int last = std::min(read_only(own + taps), most_pairs);
    return tap == 0 ? 0 : std::max(std::min(read_only(own + tap), last), 0);
  }

  JAXOPS_HD int first_slot(int64_t item, int tap) const {
    if (tap == taps) return slots;
    return tap + int64_t{slots - taps} * start(item, tap) / std::max(start(item, taps), 1);
  }

  JAXOPS_HD Share share(int64_t item, int slot) const {
    int tap = 0, first = 0, end = slots;
    for (int high = taps; high - tap > 1;) {
      const int middle = (tap + high) / 2, found = first_slot(item, middle);
      found <= slot ? (tap = middle, first = found) : (high = middle, end = found);
    }
    return {start(item, tap), start(item, tap + 1), slot - first, end - first};
  }

  // Turns a pair into a row of x and one of dy. Returns whether both exist.
  JAXOPS_HD bool orient(Pair& pair) const {
    if (reversed) pair = {pair.row, pair.source};
    return in_range(pair.source, sources) && in_range(pair.row, rows);
  }
};

void convolve(const Device& device, Call& call, const Convolution& p);
void kernel_gradient(const Device& device, Call& call, KernelGradient p);
// Only CUDA has this, and not for every call: it returns false if it has done nothing.
bool convolve_and_normalise(const Device& device, Call& call, const Convolution& p,
                            const NormOperands& norm);

// In plain arithmetic, with no use of a row's neighbours in memory: for narrow groups, and on a GPU
// for whatever the tensor cores cannot do.
void convolve_directly(const Device& device, Call& call, const Convolution& p);
void kernel_gradient_directly(const Device& device, Call& call, const KernelGradient& p);

// Adds up partial sums of shape (slots, ins, out_channels), in the accumulator's type.
void add_partial_sums(const Device& device, const KernelGradient& p, const void* partial_sums);

}  // namespace jaxops::sparse
