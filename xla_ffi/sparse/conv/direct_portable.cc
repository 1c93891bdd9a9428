// Sparse convolution and its kernel's gradient in plain arithmetic, on either back end. A task
// computes a *run* of adjacent output channels.
//
// This serves what the GEMMs cannot: float64, full float32 precision, unaligned arrays, Turing, and
// on the CPU very narrow groups.
#include "core/parallel/for_each.h"
#include "core/vector.h"
#include "sparse/conv/params.h"

namespace jaxops::sparse {

constexpr int kRun = 8;

template <typename Real>
using Run = Vector<Real, kRun>;

// Where the inputs of each channel of a run start in a row of x.
struct RunInputs {
  int first[kRun];

  JAXOPS_HD RunInputs(const GemmShape& p, int channel) {
    JAXOPS_UNROLL
    for (int c = 0; c < kRun; ++c)
      first[c] = std::min((channel + c) / p.outs, p.groups - 1) * p.ins;
  }

  template <typename T>
  JAXOPS_HD Run<Accumulator<T>> load(const T* row) const {
    Run<Accumulator<T>> values;
    if (first[0] == first[kRun - 1]) {
      const Accumulator<T> value = widen(row[first[0]]);
      JAXOPS_UNROLL
      for (int c = 0; c < kRun; ++c) values.at[c] = value;
    } else {
      JAXOPS_UNROLL
      for (int c = 0; c < kRun; ++c) values.at[c] = widen(row[first[c]]);
    }
    return values;
  }
};

template <typename T>
void convolve_as(const Device& device, Call& call, const ConvParams& p) {
  using Real = Accumulator<T>;
  const int runs = ceil_div(p.out_channels(), kRun);
  const int64_t kernel_runs = product({p.taps, p.ins, runs});
  Run<Real>* const weights =
      call.scratch<Run<Real>>("weights", product({p.kernels(), kernel_runs}));
  // Rearrange the kernel as (tap, input channel, run).
  for_each(device, p.kernels(), kernel_runs * kRun, [=] JAXOPS_LAMBDA(int64_t copy, int64_t index) {
    const int channel = index % (runs * kRun);
    const int64_t row = index / (runs * kRun);
    weights[copy * kernel_runs + index / kRun].at[index % kRun] =
        channel < p.out_channels()
            ? p.weight<T>(copy, row / p.ins, channel / p.outs, row % p.ins, channel % p.outs)
            : 0;
  });
  // A task takes one run of one row.
  for_each(device, p.items, int64_t{p.rows} * runs, [=] JAXOPS_LAMBDA(int64_t item, int64_t task) {
    const int row = task / runs, run = task % runs, channel = run * kRun;
    const bool is_live = row < p.live_rows(item);
    const RunInputs inputs(p, channel);
    const T* const x = p.x.item<const T>(item);
    const int* const entries = p.table.item<const int>(item) + row * p.taps;
    const Run<Real>* const own = weights + item / p.items_per_kernel * kernel_runs + run;
    Run<Real> sums = {};
    for (int tap = 0; is_live && tap < p.taps; ++tap) {
      if (!in_range(entries[tap], p.sources)) continue;
      for (int in = 0; in < p.ins; ++in) {
        const Run<Real> values = inputs.load(x + int64_t{entries[tap]} * p.in_channels() + in);
        const Run<Real> factors = own[(int64_t{tap} * p.ins + in) * runs];
        multiply_add(sums, values, factors);
      }
    }
    T* const y = p.y.contiguous_item<T>(item) + int64_t{row} * p.out_channels();
    const T* const bias = is_live ? p.bias.item<const T>(item) : nullptr;
    JAXOPS_UNROLL
    for (int c = 0; c < kRun; ++c) {
      if (channel + c >= p.out_channels()) break;
      y[channel + c] = narrow<T>(sums.at[c] + (bias ? widen(bias[channel + c]) : 0));
    }
  });
}

template <typename T>
void kernel_gradient_as(const Device& device, Call& call, const KernelGradientParams& p) {
  using Real = Accumulator<T>;
  constexpr int kStep = 16, kStepsPerBlock = 16;
  const int runs = ceil_div(p.out_channels(), kRun);
  Real* const partial_sums =
      call.scratch<Real>("partial_sums", product({p.items, p.splits, p.ins, p.out_channels()}));
  // A task takes one run of one input channel, for one split.
  const int64_t tasks = product({p.splits, p.ins, runs});
  for_each(device, p.items, tasks, [=] JAXOPS_LAMBDA(int64_t item, int64_t task) {
    const int channel = task % runs * kRun, in = task / runs % p.ins, split = task / runs / p.ins;
    const int channels = std::min(p.out_channels() - channel, int{kRun});
    const RunInputs inputs(p, channel);
    const SplitRange split_range = p.split_range(item, split);
    const T *const x = p.x.item<const T>(item), *const dy = p.dy.item<const T>(item);
    const Pair* const pairs = p.pairs.item<const Pair>(item);
    // Summed in blocks, since a split may have so many pairs that one float32 sum would drift.
    Run<Real> total = {}, sums = {};
    int steps = 0;
    for (int64_t first = split_range.begin + int64_t{split_range.part} * kStep;
         first < split_range.end; first += int64_t{split_range.parts} * kStep) {
      for (int64_t i = first; i < first + kStep && i < split_range.end; ++i) {
        Pair pair = pairs[i];
        if (!p.orient(split_range, pair)) continue;
        const Run<Real> values = inputs.load(x + int64_t{pair.source} * p.in_channels() + in);
        const T* const factors = dy + int64_t{pair.row} * p.out_channels() + channel;
        JAXOPS_UNROLL
        for (int c = 0; c < kRun; ++c) {
          if (c < channels) sums.at[c] += values.at[c] * widen(factors[c]);
        }
      }
      if (++steps % kStepsPerBlock == 0) multiply_add(total, 1, sums), sums = {};
    }
    Real* const out = partial_sums + ((item * p.splits + split) * p.ins + in) * p.out_channels();
    JAXOPS_UNROLL
    for (int c = 0; c < kRun; ++c) {
      if (c < channels) out[channel + c] = total.at[c] + sums.at[c];
    }
  });
  add_partial_sums(device, p, partial_sums);
}

template <typename Real>
void add_partial_sums_as(const Device& device, const KernelGradientParams& p,
                         const Real* partial_sums) {
  const int64_t size = int64_t{p.ins} * p.out_channels(), runs = ceil_div(size, kRun);
  for_each(device, p.items, p.taps * runs, [=] JAXOPS_LAMBDA(int64_t item, int64_t task) {
    const int tap = task / runs, end = p.first_split(item, tap + 1);
    const int64_t first = task % runs * kRun;
    Run<Real> sums = {};
    for (int split = p.first_split(item, tap); split < end; ++split) {
      JAXOPS_UNROLL
      for (int c = 0; c < kRun; ++c) {
        if (first + c < size)
          sums.at[c] += partial_sums[(item * p.splits + split) * size + first + c];
      }
    }
    JAXOPS_UNROLL
    for (int c = 0; c < kRun; ++c) {
      if (first + c < size)
        p.d_kernel.output_floats(item).store(tap * size + first + c, sums.at[c]);
    }
  });
}

void convolve_directly(const Device& device, Call& call, const ConvParams& p) {
  dispatch_float(p.dtype, [&](auto element) { convolve_as<decltype(element)>(device, call, p); });
}

void kernel_gradient_directly(const Device& device, Call& call, const KernelGradientParams& p) {
  dispatch_float(p.dtype,
                 [&](auto element) { kernel_gradient_as<decltype(element)>(device, call, p); });
}

void add_partial_sums(const Device& device, const KernelGradientParams& p,
                      const void* partial_sums) {
  if (p.dtype == DType::kFloat64) {
    add_partial_sums_as(device, p, static_cast<const double*>(partial_sums));
  } else {
    add_partial_sums_as(device, p, static_cast<const float*>(partial_sums));
  }
}

}  // namespace jaxops::sparse
