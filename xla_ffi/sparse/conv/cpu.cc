// Sparse convolution on the CPU. For each tap, the rows that have it are gathered, and multiplied
// by a register-blocked GEMM micro-kernel.
#include "core/parallel/for_each.h"
#include "sparse/conv/params.h"

namespace jaxops::sparse {
namespace {

constexpr int kBlockRows = 6;        // with two registers for each, that is 12 of AVX2's 16
constexpr int kLeastGroupWidth = 4;  // narrower groups would leave most of a panel empty

// A cache line of adjacent output channels.
template <typename Real>
struct Panel {
  static constexpr int kWidth = 64 / sizeof(Real);
  typedef Real Half __attribute__((vector_size(32), aligned(sizeof(Real)), may_alias));

  Real at[kWidth];
};

// Adds the sum over i of factor(r, i) * panels[i] to *targets[r], for each of kBlockRows rows.
template <typename Real, typename Factor>
void add_block(Panel<Real>* const (&targets)[kBlockRows], const Factor& factor,
               const Panel<Real>* panels, int depth) {
  using Half = typename Panel<Real>::Half;
  Half sums[kBlockRows][2] = {};
  for (int i = 0; i < depth; ++i) {
    const Half* const panel = reinterpret_cast<const Half*>(panels + i);
    JAXOPS_UNROLL
    for (int r = 0; r < kBlockRows; ++r) {
      const Real value = factor(r, i);
      sums[r][0] += value * panel[0], sums[r][1] += value * panel[1];
    }
  }
  JAXOPS_UNROLL
  for (int r = 0; r < kBlockRows; ++r) {
    Half* const target = reinterpret_cast<Half*>(targets[r]);
    target[0] += sums[r][0], target[1] += sums[r][1];
  }
}

// The array itself, or a float32 copy of a 16-bit one.
Batched widened(const Device& device, Call& call, const Batched& array, int64_t size) {
  if (byte_width(array.dtype) != 2) return array;
  Batched copy;
  copy.data =
      reinterpret_cast<char*>(call.scratch<float>("operand_copies", product({call.items(), size})));
  copy.bytes_per_item = size * sizeof(float);
  const auto convert = [&](auto element) {
    using T = decltype(element);
    for_each_range(device, call.items(), size, 1 << 16, [&](int64_t item, int64_t i, int64_t end) {
      const T* const from = array.item<const T>(item);
      for (float* const to = copy.contiguous_item<float>(item); i < end; ++i)
        to[i] = widen(from[i]);
    });
  };
  array.dtype == DType::kFloat16 ? convert(Float16{}) : convert(BFloat16{});
  return copy;
}

// Lays out a tap's weights for one group as panels, by output channels and then by input channel.
template <typename T>
void pack_panels(const ConvParams& p, int64_t copy, int tap, int group,
                 Panel<Accumulator<T>>* panels) {
  constexpr int kWidth = Panel<Accumulator<T>>::kWidth;
  const T* const kernel = p.kernel.item<const T>(copy * p.items_per_kernel);
  // Square blocks read and write whole cache lines, whichever way the kernel lies.
  for (int in = 0; in < p.ins; in += kWidth) {
    for (int out = 0; out < p.outs; out += kWidth) {
      const int depth = std::min(kWidth, p.ins - in), width = std::min(kWidth, p.outs - out);
      const T* const first = kernel + p.weight_index(tap, group, in, out);
      T block[kWidth][kWidth] = {};
      if (p.transposed) {
        for (int c = 0; c < width; ++c) {
          for (int i = 0; i < depth; ++i) block[i][c] = first[int64_t{c} * p.in_channels() + i];
        }
      } else {
        for (int i = 0; i < depth; ++i)
          std::copy_n(first + int64_t{i} * p.out_channels(), width, block[i]);
      }
      auto* const target = panels + int64_t{out / kWidth} * p.ins + in;
      for (int i = 0; i < depth; ++i) {
#pragma omp simd
        for (int c = 0; c < kWidth; ++c) target[i].at[c] = widen(block[i][c]);
      }
    }
  }
}

// A task computes kRows rows and kPanels panels of one group, in accumulators that stay in the
// cache.
template <typename Real>
struct ForwardTask {
  static constexpr int kWidth = Panel<Real>::kWidth, kRows = 192, kPanels = 4;

  const ConvParams& p;
  Batched x;
  const Panel<Real>* weights;  // by kernel, group, tap, panel and input channel
  int panels;

  void run(int64_t item, int begin, int end, int group, int first_panel) const {
    const int own_panels = std::min(kPanels, panels - first_panel);
    const int live = std::min(end, p.live_rows(item));
    const int* const table = p.table.item<const int>(item);
    Panel<Real> sums[kRows + 1][kPanels] = {};  // the last row takes what fills up a block
    for (int tap = 0; tap < p.taps; ++tap) {
      const Real* inputs[kRows + kBlockRows];
      int rows[kRows + kBlockRows], count = 0;
      for (int row = begin; row < live; ++row) {
        const int source = table[row * p.taps + tap];
        const bool is_present = in_range(source, p.sources);
        inputs[count] = x.item<const Real>(item) +
                        int64_t{is_present ? source : 0} * p.in_channels() + group * p.ins;
        rows[count] = row - begin;
        count += is_present;
      }
      for (int i = count; i % kBlockRows != 0; ++i) inputs[i] = inputs[0], rows[i] = kRows;
      const int64_t matrix = (item / p.items_per_kernel * p.groups + group) * p.taps + tap;
      for (int panel = 0; panel < own_panels; ++panel) {
        for (int first = 0; first < count; first += kBlockRows) {
          Panel<Real>* targets[kBlockRows];
          for (int r = 0; r < kBlockRows; ++r) targets[r] = &sums[rows[first + r]][panel];
          add_block(
              targets, [&](int r, int in) { return inputs[first + r][in]; },
              weights + (matrix * panels + first_panel + panel) * p.ins, p.ins);
        }
      }
    }
    const int channel = group * p.outs + first_panel * kWidth;
    const int channels = std::min(own_panels * kWidth, p.outs - first_panel * kWidth);
    dispatch_float(p.dtype, [&](auto element) {
      using T = decltype(element);
      if constexpr (std::is_same_v<Accumulator<T>, Real>) {
        Real bias[kPanels * kWidth] = {};
        for (int c = 0; p.bias && c < channels; ++c) {
          bias[c] = widen(p.bias.item<const T>(item)[channel + c]);
        }
        for (int row = begin; row < end; ++row) {
          T* const y = p.y.contiguous_item<T>(item) + int64_t{row} * p.out_channels() + channel;
          const Real* const own = reinterpret_cast<const Real*>(sums[row - begin]);
          for (int c = 0; c < channels; ++c) y[c] = narrow<T>(row < live ? own[c] + bias[c] : 0);
        }
      }
    });
  }
};

template <typename Real>
void convolve_in(const Device& device, Call& call, const ConvParams& p) {
  using Job = ForwardTask<Real>;
  const int panels = ceil_div(p.outs, Job::kWidth);
  const int64_t matrices = product({p.kernels(), p.groups, p.taps});
  auto* const weights = call.scratch<Panel<Real>>("weights", product({matrices, panels, p.ins}));
  dispatch_float(p.dtype, [&](auto element) {
    using T = decltype(element);
    if constexpr (std::is_same_v<Accumulator<T>, Real>) {
      for_each_range(device, p.kernels(), p.groups * p.taps, 1, [&](int64_t copy, int own, int) {
        const int64_t matrix = copy * p.groups * p.taps + own;
        pack_panels<T>(p, copy, own % p.taps, own / p.taps, weights + matrix * panels * p.ins);
      });
    }
  });
  const Job job{p, widened(device, call, p.x, int64_t{p.sources} * p.in_channels()), weights,
                panels};
  // With few rows, the threads share out the output channels.
  const int64_t row_tiles = ceil_div(p.rows, Job::kRows), strips = ceil_div(panels, Job::kPanels);
  for_each_range(device, p.items, row_tiles * p.groups * strips, 1,
                 [&](int64_t item, int64_t task, int64_t) {
                   const int begin = task / strips / p.groups * Job::kRows;
                   job.run(item, begin, std::min(begin + Job::kRows, p.rows),
                           task / strips % p.groups, task % strips * Job::kPanels);
                 });
}

// Adds the products of some pairs to `sums`, which has a row for each input channel of a group.
template <typename Real>
void add_pairs(const KernelGradientParams& p, const SplitRange& split_range, const Real* x,
               const Real* dy, const Pair* pairs, int count, Real* sums) {
  constexpr int kWidth = Panel<Real>::kWidth, kStep = 128;
  for (int first = 0; first < count; first += kStep) {
    const Real *inputs[kStep], *cotangents[kStep];
    int depth = 0;
    for (int i = first; i < std::min(first + kStep, count); ++i) {
      Pair pair = pairs[i];
      if (!p.orient(split_range, pair)) continue;
      inputs[depth] = x + int64_t{pair.source} * p.in_channels();
      cotangents[depth++] = dy + int64_t{pair.row} * p.out_channels();
    }
    for (int group = 0; group < p.groups; ++group) {
      for (int out = 0; out < p.outs; out += kWidth) {
        const int channel = group * p.outs + out, channels = std::min(kWidth, p.outs - out);
        Panel<Real> panels[kStep];
        for (int i = 0; i < depth; ++i) {
          const Real* const from = cotangents[i] + channel;
          if (channels == kWidth) {
            std::memcpy(panels + i, from, sizeof(panels[i]));
          } else {
            for (int c = 0; c < kWidth; ++c) panels[i].at[c] = c < channels ? from[c] : 0;
          }
        }
        for (int in = 0; in < p.ins; in += kBlockRows) {
          Panel<Real> block[kBlockRows] = {}, *targets[kBlockRows];
          int offsets[kBlockRows];
          for (int r = 0; r < kBlockRows; ++r) {
            targets[r] = block + r, offsets[r] = group * p.ins + std::min(in + r, p.ins - 1);
          }
          add_block(targets, [&](int r, int i) { return inputs[i][offsets[r]]; }, panels, depth);
          for (int r = 0; r < std::min(kBlockRows, p.ins - in); ++r) {
            Real* const row = sums + int64_t{in + r} * p.out_channels() + channel;
            for (int c = 0; c < channels; ++c) row[c] += block[r].at[c];
          }
        }
      }
    }
  }
}

template <typename Real>
void kernel_gradient_in(const Device& device, Call& call, const KernelGradientParams& p) {
  const int64_t size = int64_t{p.ins} * p.out_channels();
  Real* const partial_sums = call.scratch<Real>("partial_sums", product({p.items, p.splits, size}));
  const Batched x = widened(device, call, p.x, int64_t{p.sources} * p.in_channels());
  const Batched dy = widened(device, call, p.dy, int64_t{p.rows} * p.out_channels());
  for_each_range(device, p.items, p.splits, 1, [&](int64_t item, int split, int) {
    Real* const sums = partial_sums + (item * p.splits + split) * size;
    std::fill_n(sums, size, 0);
    // CPU threads do not run in step, so here a split's pairs are contiguous.
    const SplitRange split_range = p.split_range(item, split);
    const int64_t count = std::max(split_range.end - split_range.begin, 0);
    const int first = count * split_range.part / split_range.parts,
              end = count * (split_range.part + 1) / split_range.parts;
    add_pairs(p, split_range, x.item<const Real>(item), dy.item<const Real>(item),
              p.pairs.item<const Pair>(item) + split_range.begin + first, end - first, sums);
  });
  add_partial_sums(device, p, partial_sums);
}

bool suits_blocks(const GemmShape& p) {
  return p.sources > 0 && p.ins > 0 && (p.groups == 1 || p.outs >= kLeastGroupWidth);
}

}  // namespace

bool convolve(const Device& device, Call& call, const ConvParams& p, const NormOperands&) {
  if (!suits_blocks(p)) {
    convolve_directly(device, call, p);
  } else if (p.dtype == DType::kFloat64) {
    convolve_in<double>(device, call, p);
  } else {
    convolve_in<float>(device, call, p);
  }
  return false;
}

void kernel_gradient(const Device& device, Call& call, KernelGradientParams p) {
  if (!suits_blocks(p)) return kernel_gradient_directly(device, call, p);
  constexpr int kSpareSplits = 64;  // not by the threads, or the result would depend on them
  p.splits = std::min(p.splits, p.taps + kSpareSplits);
  p.dtype == DType::kFloat64 ? kernel_gradient_in<double>(device, call, p)
                             : kernel_gradient_in<float>(device, call, p);
}

}  // namespace jaxops::sparse
