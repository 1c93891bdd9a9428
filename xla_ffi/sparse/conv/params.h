// Sparse convolution and the gradient of its kernel: the checked arguments, and what each back end
// provides.
//   y[row]        = bias + sum over taps of x[table[row, tap]] @ kernel[tap]
//   d_x[source]   = sum over taps of dy[reversed table[source, tap]] @ kernel[tap]^T
//   d_kernel[tap] = sum over the tap's pairs of outer(x[source], dy[row])
// The second is the first with a transposed kernel, so it needs no code of its own. No sum uses
// atomics, and all three are deterministic.
#pragma once

#include "sparse/maps/params.h"
#include "sparse/norm/params.h"

namespace jaxops::sparse {

// The sizes that both calls have. `ins` and `outs` are the channels of one group.
struct GemmShape {
  int64_t items;
  DType dtype;
  int taps, groups, ins, outs;
  int sources, rows;
  bool tensor_cores;  // whether they may be used

  JAXOPS_HD int in_channels() const { return groups * ins; }
  JAXOPS_HD int out_channels() const { return groups * outs; }
};

// Rows of y from `count` on are padding, and become 0.
struct ConvParams : GemmShape {
  bool flipped;     // column t of the table goes with the kernel's tap `taps - 1 - t`
  bool transposed;  // the kernel is that of a convolution from y to x, as for d_x
  Batched x, kernel, bias, table, count;
  Batched order;  // in which to take the rows, or absent; it affects only the speed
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

// The pairs that one split sums: of its tap's pairs [begin, end), the steps `part`, `part + parts`,
// and so on.
struct SplitRange {
  int begin, end, part, parts;
  bool reversed;  // a pair's source is a row of dy, and its row one of x
};

// The kernel's gradient is a GEMM for each tap, whose K runs over the tap's pairs. K is long and
// the result is small, so it uses split-K.
//
// Each tap gets *splits* in proportion to its pairs, and each split makes a partial sum. These are
// added in a fixed order. A tap's splits interleave their steps along its pairs, so all splits
// sweep through the rows together, and share them in L2.
struct KernelGradientParams : GemmShape {
  bool reversed;    // the convolution goes from the pairs' rows to their sources
  int listed_taps;  // each later tap has the pairs of its opposite, reversed (maps/params.h)
  int max_pairs, splits;
  Batched x, dy, pairs, starts, d_kernel;

  JAXOPS_HD int start(int64_t item, int tap) const {
    const int* const own = starts.item<const int>(item);
    const int last = std::min(read_only(own + listed_taps), max_pairs);
    return tap == 0 ? 0 : std::max(std::min(read_only(own + tap), last), 0);
  }

  // The pairs of the taps before this one, listed or not.
  JAXOPS_HD int64_t pairs_before(int64_t item, int tap) const {
    if (tap <= listed_taps) return start(item, tap);
    return int64_t{start(item, listed_taps)} + start(item, taps - listed_taps) -
           start(item, taps - tap);
  }

  JAXOPS_HD int first_split(int64_t item, int tap) const {
    if (tap == taps) return splits;
    const int64_t all = std::max<int64_t>(pairs_before(item, taps), 1);
    return tap + (splits - taps) * pairs_before(item, tap) / all;
  }

  JAXOPS_HD SplitRange split_range(int64_t item, int split) const {
    int tap = 0, first = 0, end = splits;
    for (int high = taps; high - tap > 1;) {
      const int middle = (tap + high) / 2, found = first_split(item, middle);
      found <= split ? (tap = middle, first = found) : (high = middle, end = found);
    }
    const bool is_listed = tap < listed_taps;
    const int listed = is_listed ? tap : taps - 1 - tap;
    return {start(item, listed), start(item, listed + 1), split - first, end - first,
            reversed == is_listed};
  }

  // Turns a pair into a row of x and one of dy. Returns whether both exist.
  JAXOPS_HD bool orient(const SplitRange& range, Pair& pair) const {
    if (range.reversed) pair = {pair.row, pair.source};
    return in_range(pair.source, sources) && in_range(pair.row, rows);
  }
};

// A back end may fuse the `norm` that follows, if it has a mean. It returns whether it has.
bool convolve(const Device& device, Call& call, const ConvParams& p, const NormOperands& norm);
void kernel_gradient(const Device& device, Call& call, KernelGradientParams p);

// In plain arithmetic, with no use of a row's neighbours in memory: for narrow groups, and on a GPU
// for whatever the tensor cores cannot do.
void convolve_directly(const Device& device, Call& call, const ConvParams& p);
void kernel_gradient_directly(const Device& device, Call& call, const KernelGradientParams& p);

// Adds up partial sums of shape (splits, ins, out_channels), in the accumulator's type.
void add_partial_sums(const Device& device, const KernelGradientParams& p,
                      const void* partial_sums);

}  // namespace jaxops::sparse
