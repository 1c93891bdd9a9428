// Sparse batch norm, on either back end. params.h has the formulas, and core/parallel/columns.h the
// division of the work.
//
// Each direction is a reduction over the columns and then an elementwise pass. The reductions begin
// at the last row, so that every pass starts on what the one before left in the cache.
#include "core/math/fast_math.h"
#include "core/parallel/columns.h"
#include "core/vector.h"
#include "sparse/norm/params.h"

#ifdef __CUDACC__
#include "core/cuda/vector_access.cuh"
#endif

namespace jaxops::sparse {

// The addresses of one item's buffers. Small calls spend most of their time in this prologue, so
// the usual batches skip the general address arithmetic with one branch.
struct Item {
  char *x, *mean, *var, *scale, *bias, *residual, *y, *d_x, *d_residual;
  int live;  // rows

  JAXOPS_HD Item(const NormParams& p, int64_t item)
      : d_x(p.d_x.contiguous_item<char>(item)),
        d_residual(p.d_residual.contiguous_item<char>(item)) {
    const char* count;
    const auto find = [&](const auto& in) {
      count = in(p.count), x = in(p.x), mean = in(p.mean), var = in(p.var), scale = in(p.scale);
      bias = in(p.bias), residual = in(p.residual), y = in(p.y);
    };
    if (p.has_runs) {
      find([&](const Batched& buffer) { return buffer.item<char>(item); });
    } else {
      find([&](const Batched& buffer) { return buffer.contiguous_item<char>(item); });
    }
    live = std::min(std::max(read_only(reinterpret_cast<const int*>(count)), 0), int{p.rows});
  }
};

// A thread's channels in one of the call's matrices, which may be absent.
template <typename T, int N>
class ThreadColumns {
 public:
  using Values = Array<Accumulator<T>, N>;

  JAXOPS_HD ThreadColumns(const NormParams& p, char* matrix, int channel)
      : first_(matrix ? reinterpret_cast<T*>(matrix) + channel : nullptr), pitch_(p.channels) {}

  // A load that may still be under way. Calling it waits, and gives the values.
  struct Pending {
#ifdef __CUDA_ARCH__
    VectorBits<T, N> bits;
    __device__ Values operator()() const { return bit_cast<Values>(widen_bits<T, N>(bits)); }
#else
    Values values;
    JAXOPS_HD Values operator()() const { return values; }
#endif
  };

  // Zeros, unless `enabled`.
  JAXOPS_HD Pending load(int64_t row, bool enabled) const {
    Pending pending = {};
#ifdef __CUDA_ARCH__
    load_early_if(pending.bits, first_ + row * pitch_, enabled && first_);
#else
    if (!enabled || !first_) return pending;
    for (int c = 0; c < N; ++c) pending.values.at[c] = widen(first_[row * pitch_ + c]);
#endif
    return pending;
  }

  JAXOPS_HD void store(int64_t row, const Values& values) const {
    if (!first_) return;
#ifdef __CUDA_ARCH__
    store_vector(first_ + row * pitch_, bit_cast<Vector<Accumulator<T>, N>>(values));
#else
    for (int c = 0; c < N; ++c) first_[row * pitch_ + c] = narrow<T>(values.at[c]);
#endif
  }

 private:
  T* const first_;
  const int pitch_;
};

// Calls use(row, load(row)()) on a thread's rows. A GPU starts several loads before it uses one,
// and some of those lie past the end.
template <typename T, typename Load, typename Use>
JAXOPS_HD void for_each_row(const RowRange& range, const Load& load, const Use& use) {
  const int end = range.end;
#ifdef __CUDA_ARCH__
  constexpr int kCount = 16 / sizeof(T);
#else
  constexpr int kCount = 1;
#endif
  JAXOPS_NO_UNROLL
  for (int first = range.first; first < end; first += kCount * range.step) {
    decltype(load(0)) loaded[kCount];
    JAXOPS_UNROLL
    for (int k = 0; k < kCount; ++k) loaded[k] = load(first + k * range.step);
    JAXOPS_UNROLL
    for (int k = kCount - 1; k >= 0; --k) {  // the last first, or nvcc would delay its load
      if (first + k * range.step < end) use(first + k * range.step, loaded[k]());
    }
  }
}

// Welford's partial moments: a count, a mean, and a sum of squared deviations. They merge by the
// formula of Chan, Golub and LeVeque, so nothing cancels when the mean dwarfs the spread.
template <typename Real>
struct Moments {
  Real rows, mean, squares;

  JAXOPS_HD void merge(const Moments& other) {
    const Real apart = other.mean - mean, before = rows;
    rows += other.rows;
    const Real shift = apart * (before > 0 ? other.rows * fast_reciprocal(rows) : 1);
    mean += shift;
    squares += other.squares + before * shift * apart;
  }
};

// The reduction that finds the mean and the variance. A thread takes the moments of kAtOnce rows at
// a time, relative to its first row, and merges those into its own.
template <typename T, int N>
struct MomentsTask {
  using Real = Accumulator<T>;
  using Partial = Moments<Real>;
  static constexpr int kWidth = N, kAtOnce = 24 / sizeof(T);
  NormParams p;

  JAXOPS_HD void operator()(const RowRange& range, Partial* parts) const {
    const Item item(p, range.item);
    const ThreadColumns<T, N> x(p, item.x, range.channel);
    const int live = item.live, end = std::min(range.end, live);
    const auto load = [&](int i) { return x.load(live - 1 - i, i < end); };
    const auto origin = load(range.first)();
    Partial own[N] = {};
    JAXOPS_NO_UNROLL
    for (int first = range.first; first < end; first += kAtOnce * range.step) {
      Array<Real, N> values[kAtOnce];
      Real rows = 0;
      const auto exists = [&](int k) { return first + k * range.step < end; };
      JAXOPS_UNROLL
      for (int k = 0; k < kAtOnce; ++k)
        values[k] = load(first + k * range.step)(), rows += exists(k);
      const Real share = fast_reciprocal(rows);
      JAXOPS_UNROLL
      for (int c = 0; c < N; ++c) {
        Partial few{rows, 0, 0};
        JAXOPS_UNROLL
        for (int k = 0; k < kAtOnce; ++k)
          few.mean += exists(k) ? (values[k].at[c] -= origin.at[c]) * share : 0;
        JAXOPS_UNROLL
        for (int k = 0; k < kAtOnce; ++k) {
          const Real apart = values[k].at[c] - few.mean;
          few.squares += exists(k) ? apart * apart : 0;
        }
        own[c].merge(few);
      }
    }
    JAXOPS_UNROLL
    for (int c = 0; c < N; ++c)
      parts[c] = {own[c].rows, origin.at[c] + own[c].mean, own[c].squares};
  }

  JAXOPS_HD void finish(int64_t item, int channel, const Partial& all) const {
    p.mean.contiguous_item<Real>(item)[channel] = all.mean;
    p.var.contiguous_item<Real>(item)[channel] = all.squares / std::max(all.rows, Real{1});
  }
};

// The normalisation of N channels.
template <typename T, int N>
struct Affine {
  using Real = Accumulator<T>;
  Real mean[N], inverse[N], gain[N], bias[N];

  JAXOPS_HD Affine(const NormParams& p, const Item& item, int channel) {
    // With no branch on the dtypes, so that all loads are in flight together.
    const auto load = [&](char* vector, DType dtype) {
      const bool is_narrow = sizeof(T) < sizeof(Real) && dtype == p.dtype;
      auto values = ThreadColumns<Real, N>(p, vector, channel).load(0, !is_narrow)();
      if constexpr (sizeof(T) < sizeof(Real))
        values += ThreadColumns<T, N>(p, vector, channel).load(0, is_narrow)();
      return values;
    };
    const auto means = ThreadColumns<Real, N>(p, item.mean, channel).load(0, true)();
    const auto vars = ThreadColumns<Real, N>(p, item.var, channel).load(0, true)();
    const auto scales = load(item.scale, p.scale.dtype), biases = load(item.bias, p.bias.dtype);
    JAXOPS_UNROLL
    for (int c = 0; c < N; ++c) {
      mean[c] = means.at[c], bias[c] = biases.at[c];
      inverse[c] = reciprocal_sqrt(vars.at[c] + Real(p.epsilon));
      gain[c] = p.scale ? scales.at[c] * inverse[c] : inverse[c];
    }
  }

  JAXOPS_HD Real operator()(int c, Real x, Real residual) const {
    return before_relu(x, mean[c], gain[c], bias[c], residual);
  }

  // The cotangent before the ReLU.
  template <typename Row>
  JAXOPS_HD Real before_relu_gradient(const NormParams& p, int c, const Row& row) const {
    return !p.relu | ((*this)(c, row.x.at[c], row.residual.at[c]) > 0) ? row.dy.at[c] : 0;
  }
};

// What the passes over the elements read of a row.
template <typename T, int N, bool kBackward>
class Reader {
 public:
  using Real = Accumulator<T>;
  struct Row {
    Array<Real, N> x, residual, dy;
  };
  struct Pending {
    typename ThreadColumns<T, N>::Pending x, residual, dy;
    JAXOPS_HD Row operator()() const { return {x(), residual(), dy()}; }
  };

  JAXOPS_HD Reader(const NormParams& p, const RowRange& range)
      : item(p, range.item),
        affine(p, item, range.channel),
        x_(p, item.x, range.channel),
        residual_(p, item.residual, range.channel),
        dy_(p, item.y, range.channel) {}

  JAXOPS_HD Pending operator()(int row) const {
    const bool is_live = in_range(row, item.live);
    Pending pending{x_.load(row, is_live), residual_.load(row, is_live), {}};
    if (kBackward) pending.dy = dy_.load(row, is_live);
    return pending;
  }

  const Item item;
  const Affine<T, N> affine;

 private:
  const ThreadColumns<T, N> x_, residual_, dy_;
};

// The elementwise pass that computes y. Padding rows become 0.
template <typename T, int N>
struct NormaliseTask {
  NormParams p;

  JAXOPS_HD void operator()(const RowRange& range) const {
    const Reader<T, N, false> read(p, range);
    const ThreadColumns<T, N> y(p, read.item.y, range.channel);
    for_each_row<T>(range, read, [&](int row, const auto& inputs) {
      Array<Accumulator<T>, N> values;
      JAXOPS_UNROLL
      for (int c = 0; c < N; ++c) {
        const auto value = read.affine(c, inputs.x.at[c], inputs.residual.at[c]);
        values.at[c] = row >= read.item.live || (p.relu && value < 0) ? 0 : value;
      }
      y.store(row, values);
    });
  }
};

// The reduction of the backward pass. It gives the gradients of the mean, variance, scale and bias.
// On its way it writes d_residual, and also d_x if the moments are not x's own.
template <typename T, int N>
struct ParameterGradientTask {
  using Real = Accumulator<T>;
  struct Partial {
    Real plain, centred;  // the sums of g and of g (x - mean)
    JAXOPS_HD void merge(const Partial& other) { plain += other.plain, centred += other.centred; }
  };
  static constexpr int kWidth = N;
  NormParams p;

  JAXOPS_HD void operator()(const RowRange& range, Partial* parts) const {
    const Reader<T, N, true> read(p, range);
    const ThreadColumns<T, N> d_x(p, read.item.d_x, range.channel),
        d_residual(p, read.item.d_residual, range.channel);
    Real plain[N] = {}, centred[N] = {};
    const auto load = [&](int i) { return read(p.rows - 1 - i); };
    for_each_row<T>(range, load, [&](int i, const auto& inputs) {
      const int row = p.rows - 1 - i;
      const bool is_live = in_range(row, read.item.live);
      Array<Real, N> before_relu_gradient, scaled;
      JAXOPS_UNROLL
      for (int c = 0; c < N; ++c) {
        before_relu_gradient.at[c] = read.affine.before_relu_gradient(p, c, inputs);
        scaled.at[c] = is_live ? before_relu_gradient.at[c] * read.affine.gain[c] : 0;
        plain[c] += before_relu_gradient.at[c];
        centred[c] +=
            is_live ? before_relu_gradient.at[c] * (inputs.x.at[c] - read.affine.mean[c]) : 0;
      }
      d_residual.store(row, before_relu_gradient);
      if (!p.has_own_moments) d_x.store(row, scaled);
    });
    JAXOPS_UNROLL
    for (int c = 0; c < N; ++c) parts[c] = {plain[c], centred[c]};
  }

  JAXOPS_HD void finish(int64_t item, int channel, const Partial& all) const {
    const Item own(p, item);
    const Affine<T, 1> affine(p, own, channel);
    const Real gain = affine.gain[0], inverse = affine.inverse[0];
    const bool has_rows = own.live > 0;
    const Real d_scale = has_rows ? all.centred * inverse : 0;
    p.d_mean.contiguous_item<Real>(item)[channel] = has_rows ? -gain * all.plain : 0;
    p.d_var.contiguous_item<Real>(item)[channel] = has_rows ? -gain * d_scale * inverse / 2 : 0;
    if (p.d_scale) p.d_scale.output_floats(item).store(channel, d_scale);
    if (p.d_bias) p.d_bias.output_floats(item).store(channel, all.plain);
  }
};

// The elementwise pass that computes d_x, if the moments are x's own.
template <typename T, int N>
struct InputGradientTask {
  using Real = Accumulator<T>;
  NormParams p;

  JAXOPS_HD void operator()(const RowRange& range) const {
    const Reader<T, N, true> read(p, range);
    const ThreadColumns<T, N> d_x(p, read.item.d_x, range.channel);
    const Real share = Real{1} / std::max(read.item.live, 1);
    Real offset[N], slope[N];
    JAXOPS_UNROLL
    for (int c = 0; c < N; ++c) {
      offset[c] = p.d_mean.contiguous_item<const Real>(range.item)[range.channel + c] * share;
      slope[c] = p.d_var.contiguous_item<const Real>(range.item)[range.channel + c] * (2 * share);
    }
    for_each_row<T>(range, read, [&](int row, const auto& inputs) {
      Array<Real, N> values;
      JAXOPS_UNROLL
      for (int c = 0; c < N; ++c) {
        const Real value = read.affine.before_relu_gradient(p, c, inputs) * read.affine.gain[c] +
                           (offset[c] + slope[c] * (inputs.x.at[c] - read.affine.mean[c]));
        values.at[c] = row < read.item.live ? value : 0;
      }
      d_x.store(row, values);
    });
  }
};

// Calls body(element, width, columns), with the width as an integral constant.
template <typename Body>
void dispatch_columns(const Call& call, const NormParams& p, const Body& body) {
  dispatch_float(p.dtype, [&](auto element) {
    const auto run = [&](auto width) {
      body(element, width, Columns(call.items(), p.rows, p.channels, width));
    };
    if constexpr (sizeof(element) <= sizeof(float)) {
      bool vectorises = p.channels % Columns::kWidth == 0;
      for (const Batched& buffer :
           {p.x, p.mean, p.var, p.scale, p.bias, p.residual, p.y, p.d_x, p.d_residual})
        vectorises &= buffer.aligned(16);
      if (vectorises) return run(std::integral_constant<int, Columns::kWidth>{});
    }
    run(std::integral_constant<int, 1>{});
  });
}

void find_moments(const Device& device, Call& call, const NormParams& p) {
  dispatch_columns(call, p, [&](auto element, auto width, const Columns& columns) {
    reduce_columns(device, call, columns, MomentsTask<decltype(element), width()>{p});
  });
}

void normalise(const Device& device, Call& call, const NormParams& p) {
  dispatch_columns(call, p, [&](auto element, auto width, const Columns& columns) {
    map_columns(device, columns, NormaliseTask<decltype(element), width()>{p});
  });
}

void normalise_backward(const Device& device, Call& call, const NormParams& p) {
  dispatch_columns(call, p, [&](auto element, auto width, const Columns& columns) {
    using T = decltype(element);
    reduce_columns(device, call, columns, ParameterGradientTask<T, width()>{p});
    if (!p.has_own_moments || !p.d_x) return;
    NormParams rest = p;
    // The residual's gradient has passed the ReLU already, which saves reading a matrix.
    if (p.d_residual) rest.y = p.d_residual, rest.relu = false, rest.residual = {};
    map_columns(device, columns, InputGradientTask<T, width()>{rest});
  });
}

}  // namespace jaxops::sparse
