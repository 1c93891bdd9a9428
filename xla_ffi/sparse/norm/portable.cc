// Each direction is a reduction over the columns and then a pass over the elements. Reductions
// begin at the last row, so that every pass starts on what the one before left in the cache.
#include "core/math/fast_math.h"
#include "core/parallel/columns.h"
#include "core/terms.h"
#include "sparse/norm/params.h"

#ifdef __CUDACC__
#include "core/cuda/vector_access.cuh"
#endif

namespace jaxops::sparse {

// Where one item lies in the buffers. Small calls spend most of their time getting started, so the
// usual batches take one branch past all the code for the others.
struct Item {
  char *x, *mean, *var, *scale, *bias, *residual, *y, *d_x, *d_residual;
  int live;  // rows

  JAXOPS_HD Item(const Norm& p, int64_t item)
      : d_x(p.d_x.own_item<char>(item)), d_residual(p.d_residual.own_item<char>(item)) {
    const char* count;
    const auto find = [&](const auto& in) {
      count = in(p.count), x = in(p.x), mean = in(p.mean), var = in(p.var), scale = in(p.scale);
      bias = in(p.bias), residual = in(p.residual), y = in(p.y);
    };
    if (p.has_runs) {
      find([&](const Batched& buffer) { return buffer.item<char>(item); });
    } else {
      find([&](const Batched& buffer) { return buffer.own_item<char>(item); });
    }
    live = std::min(std::max(read_only(reinterpret_cast<const int*>(count)), 0), int{p.rows});
  }
};

// A thread's channels in one of the call's matrices, which may be absent.
template <typename T, int N>
class Strip {
 public:
  using Values = Terms<Accumulator<T>, N>;

  JAXOPS_HD Strip(const Norm& p, char* matrix, int channel)
      : first_(matrix ? reinterpret_cast<T*>(matrix) + channel : nullptr), pitch_(p.channels) {}

  // A load that may still be under way. Calling it waits, and gives the values.
  struct Pending {
#ifdef __CUDA_ARCH__
    PackBits<T, N> bits;
    __device__ Values operator()() const { return bit_cast<Values>(widen_bits<T, N>(bits)); }
#else
    Values values;
    JAXOPS_HD Values operator()() const { return values; }
#endif
  };

  // Zeros, unless `wanted`.
  JAXOPS_HD Pending load(int64_t row, bool wanted) const {
    Pending pending = {};
#ifdef __CUDA_ARCH__
    load_early_if(pending.bits, first_ + row * pitch_, wanted && first_);
#else
    if (!wanted || !first_) return pending;
    for (int c = 0; c < N; ++c) pending.values.at[c] = widen(first_[row * pitch_ + c]);
#endif
    return pending;
  }

  JAXOPS_HD void store(int64_t row, const Values& values) const {
    if (!first_) return;
#ifdef __CUDA_ARCH__
    store_pack(first_ + row * pitch_, bit_cast<Pack<Accumulator<T>, N>>(values));
#else
    for (int c = 0; c < N; ++c) first_[row * pitch_ + c] = narrow<T>(values.at[c]);
#endif
  }

 private:
  T* const first_;
  const int pitch_;
};

// Calls use(row, load(row)()) on a walk's rows. A GPU starts several loads before it uses one, and
// some of those lie past the end.
template <typename T, typename Load, typename Use>
JAXOPS_HD void walk_rows(const Walk& walk, const Load& load, const Use& use) {
  const int end = walk.end;
#ifdef __CUDA_ARCH__
  constexpr int kCount = 16 / sizeof(T);
#else
  constexpr int kCount = 1;
#endif
  JAXOPS_ROLLED
  for (int first = walk.first; first < end; first += kCount * walk.step) {
    decltype(load(0)) loaded[kCount];
    JAXOPS_UNROLLED
    for (int k = 0; k < kCount; ++k) loaded[k] = load(first + k * walk.step);
    JAXOPS_UNROLLED
    for (int k = kCount - 1; k >= 0; --k) {  // the last first, or nvcc would delay its load
      if (first + k * walk.step < end) use(first + k * walk.step, loaded[k]());
    }
  }
}

// Joined as Chan, Golub and LeVeque do, so that nothing cancels when the mean dwarfs the spread.
template <typename Real>
struct Moments {
  Real rows, mean, squares;

  JAXOPS_HD void join(const Moments& other) {
    const Real apart = other.mean - mean, before = rows;
    rows += other.rows;
    const Real shift = apart * (before > 0 ? other.rows * reciprocal(rows) : 1);
    mean += shift;
    squares += other.squares + before * shift * apart;
  }
};

template <typename T, int N>
struct FindingMoments {
  using Real = Accumulator<T>;
  using Part = Moments<Real>;
  static constexpr int kWidth = N, kAtOnce = 24 / sizeof(T);
  Norm p;

  JAXOPS_HD void operator()(const Walk& walk, Part* parts) const {
    const Item item(p, walk.item);
    const Strip<T, N> x(p, item.x, walk.channel);
    const int live = item.live, end = std::min(walk.end, live);
    const auto load = [&](int i) { return x.load(live - 1 - i, i < end); };
    const auto origin = load(walk.first)();
    Part own[N] = {};
    JAXOPS_ROLLED
    for (int first = walk.first; first < end; first += kAtOnce * walk.step) {
      Terms<Real, N> values[kAtOnce];
      Real rows = 0;
      const auto exists = [&](int k) { return first + k * walk.step < end; };
      JAXOPS_UNROLLED
      for (int k = 0; k < kAtOnce; ++k)
        values[k] = load(first + k * walk.step)(), rows += exists(k);
      const Real share = reciprocal(rows);
      JAXOPS_UNROLLED
      for (int c = 0; c < N; ++c) {
        Part few{rows, 0, 0};
        JAXOPS_UNROLLED
        for (int k = 0; k < kAtOnce; ++k)
          few.mean += exists(k) ? (values[k].at[c] -= origin.at[c]) * share : 0;
        JAXOPS_UNROLLED
        for (int k = 0; k < kAtOnce; ++k) {
          const Real apart = values[k].at[c] - few.mean;
          few.squares += exists(k) ? apart * apart : 0;
        }
        own[c].join(few);
      }
    }
    JAXOPS_UNROLLED
    for (int c = 0; c < N; ++c)
      parts[c] = {own[c].rows, origin.at[c] + own[c].mean, own[c].squares};
  }

  JAXOPS_HD void finish(int64_t item, int channel, const Part& all) const {
    p.mean.own_item<Real>(item)[channel] = all.mean;
    p.var.own_item<Real>(item)[channel] = all.squares / std::max(all.rows, Real{1});
  }
};

// What is done to N channels.
template <typename T, int N>
struct Affine {
  using Real = Accumulator<T>;
  Real mean[N], inverse[N], gain[N], bias[N];

  JAXOPS_HD Affine(const Norm& p, const Item& item, int channel) {
    // With no branch on the dtypes, so that all loads fly together.
    const auto load = [&](char* vector, DType dtype) {
      const bool is_narrow = sizeof(T) < sizeof(Real) && dtype == p.dtype;
      auto values = Strip<Real, N>(p, vector, channel).load(0, !is_narrow)();
      if constexpr (sizeof(T) < sizeof(Real))
        values += Strip<T, N>(p, vector, channel).load(0, is_narrow)();
      return values;
    };
    const auto means = Strip<Real, N>(p, item.mean, channel).load(0, true)();
    const auto vars = Strip<Real, N>(p, item.var, channel).load(0, true)();
    const auto scales = load(item.scale, p.scale.dtype), biases = load(item.bias, p.bias.dtype);
    JAXOPS_UNROLLED
    for (int c = 0; c < N; ++c) {
      mean[c] = means.at[c], bias[c] = biases.at[c];
      inverse[c] = reciprocal_root(vars.at[c] + Real(p.epsilon));
      gain[c] = p.scale ? scales.at[c] * inverse[c] : inverse[c];
    }
  }

  JAXOPS_HD Real operator()(int c, Real x, Real residual) const {
    return before_relu(x, mean[c], gain[c], bias[c], residual);
  }

  // The cotangent before the ReLU.
  template <typename Row>
  JAXOPS_HD Real passed(const Norm& p, int c, const Row& row) const {
    return !p.relu | ((*this)(c, row.x.at[c], row.residual.at[c]) > 0) ? row.dy.at[c] : 0;
  }
};

// What the passes over the elements read of a row.
template <typename T, int N, bool kBackward>
class Reader {
 public:
  using Real = Accumulator<T>;
  struct Row {
    Terms<Real, N> x, residual, dy;
  };
  struct Pending {
    typename Strip<T, N>::Pending x, residual, dy;
    JAXOPS_HD Row operator()() const { return {x(), residual(), dy()}; }
  };

  JAXOPS_HD Reader(const Norm& p, const Walk& walk)
      : item(p, walk.item),
        affine(p, item, walk.channel),
        x_(p, item.x, walk.channel),
        residual_(p, item.residual, walk.channel),
        dy_(p, item.y, walk.channel) {}

  JAXOPS_HD Pending operator()(int row) const {
    const bool is_live = in_range(row, item.live);
    Pending pending{x_.load(row, is_live), residual_.load(row, is_live), {}};
    if (kBackward) pending.dy = dy_.load(row, is_live);
    return pending;
  }

  const Item item;
  const Affine<T, N> affine;

 private:
  const Strip<T, N> x_, residual_, dy_;
};

template <typename T, int N>
struct Normalising {
  Norm p;

  JAXOPS_HD void operator()(const Walk& walk) const {
    const Reader<T, N, false> read(p, walk);
    const Strip<T, N> y(p, read.item.y, walk.channel);
    walk_rows<T>(walk, read, [&](int row, const auto& given) {
      Terms<Accumulator<T>, N> values;
      JAXOPS_UNROLLED
      for (int c = 0; c < N; ++c) {
        const auto value = read.affine(c, given.x.at[c], given.residual.at[c]);
        values.at[c] = row >= read.item.live || (p.relu && value < 0) ? 0 : value;
      }
      y.store(row, values);
    });
  }
};

// The gradients of all that has one number a channel, of the residual, and of x if it reaches y
// directly alone.
template <typename T, int N>
struct SummingCotangents {
  using Real = Accumulator<T>;
  struct Part {
    Real plain, centred;
    JAXOPS_HD void join(const Part& other) { plain += other.plain, centred += other.centred; }
  };
  static constexpr int kWidth = N;
  Norm p;

  JAXOPS_HD void operator()(const Walk& walk, Part* parts) const {
    const Reader<T, N, true> read(p, walk);
    const Strip<T, N> d_x(p, read.item.d_x, walk.channel),
        d_residual(p, read.item.d_residual, walk.channel);
    Real plain[N] = {}, centred[N] = {};
    const auto load = [&](int i) { return read(p.rows - 1 - i); };
    walk_rows<T>(walk, load, [&](int i, const auto& given) {
      const int row = p.rows - 1 - i;
      const bool is_live = in_range(row, read.item.live);
      Terms<Real, N> passed, scaled;
      JAXOPS_UNROLLED
      for (int c = 0; c < N; ++c) {
        passed.at[c] = read.affine.passed(p, c, given);
        scaled.at[c] = is_live ? passed.at[c] * read.affine.gain[c] : 0;
        plain[c] += passed.at[c];
        centred[c] += is_live ? passed.at[c] * (given.x.at[c] - read.affine.mean[c]) : 0;
      }
      d_residual.store(row, passed);
      if (!p.has_own_moments) d_x.store(row, scaled);
    });
    JAXOPS_UNROLLED
    for (int c = 0; c < N; ++c) parts[c] = {plain[c], centred[c]};
  }

  JAXOPS_HD void finish(int64_t item, int channel, const Part& all) const {
    const Item own(p, item);
    const Affine<T, 1> affine(p, own, channel);
    const Real gain = affine.gain[0], inverse = affine.inverse[0];
    const bool has_rows = own.live > 0;
    const Real d_scale = has_rows ? all.centred * inverse : 0;
    p.d_mean.own_item<Real>(item)[channel] = has_rows ? -gain * all.plain : 0;
    p.d_var.own_item<Real>(item)[channel] = has_rows ? -gain * d_scale * inverse / 2 : 0;
    if (p.d_scale) p.d_scale.own_floats(item).store(channel, d_scale);
    if (p.d_bias) p.d_bias.own_floats(item).store(channel, all.plain);
  }
};

// The gradient of an x that gave the moments.
template <typename T, int N>
struct PullingBack {
  using Real = Accumulator<T>;
  Norm p;

  JAXOPS_HD void operator()(const Walk& walk) const {
    const Reader<T, N, true> read(p, walk);
    const Strip<T, N> d_x(p, read.item.d_x, walk.channel);
    const Real share = Real{1} / std::max(read.item.live, 1);
    Real offset[N], slope[N];
    JAXOPS_UNROLLED
    for (int c = 0; c < N; ++c) {
      offset[c] = p.d_mean.own_item<const Real>(walk.item)[walk.channel + c] * share;
      slope[c] = p.d_var.own_item<const Real>(walk.item)[walk.channel + c] * (2 * share);
    }
    walk_rows<T>(walk, read, [&](int row, const auto& given) {
      Terms<Real, N> values;
      JAXOPS_UNROLLED
      for (int c = 0; c < N; ++c) {
        const Real value = read.affine.passed(p, c, given) * read.affine.gain[c] +
                           (offset[c] + slope[c] * (given.x.at[c] - read.affine.mean[c]));
        values.at[c] = row < read.item.live ? value : 0;
      }
      d_x.store(row, values);
    });
  }
};

// Calls body(element, width, columns), with the width as an integral constant.
template <typename Body>
void dispatch_columns(const Call& call, const Norm& p, const Body& body) {
  dispatch_float(p.dtype, [&](auto element) {
    const auto run = [&](auto width) {
      body(element, width, Columns(call.items(), p.rows, p.channels, width));
    };
    if constexpr (sizeof(element) <= sizeof(float)) {
      bool packs = p.channels % Columns::kWidth == 0;
      for (const Batched& buffer :
           {p.x, p.mean, p.var, p.scale, p.bias, p.residual, p.y, p.d_x, p.d_residual})
        packs &= buffer.aligned(16);
      if (packs) return run(std::integral_constant<int, Columns::kWidth>{});
    }
    run(std::integral_constant<int, 1>{});
  });
}

void find_moments(const Device& device, Call& call, const Norm& p) {
  dispatch_columns(call, p, [&](auto element, auto width, const Columns& columns) {
    reduce_columns(device, call, columns, FindingMoments<decltype(element), width()>{p});
  });
}

void normalise(const Device& device, Call& call, const Norm& p) {
  dispatch_columns(call, p, [&](auto element, auto width, const Columns& columns) {
    map_columns(device, columns, Normalising<decltype(element), width()>{p});
  });
}

void normalise_backward(const Device& device, Call& call, const Norm& p) {
  dispatch_columns(call, p, [&](auto element, auto width, const Columns& columns) {
    using T = decltype(element);
    reduce_columns(device, call, columns, SummingCotangents<T, width()>{p});
    if (!p.has_own_moments || !p.d_x) return;
    Norm rest = p;
    // The residual's gradient has passed the ReLU already, which saves reading a matrix.
    if (p.d_residual) rest.y = p.d_residual, rest.relu = false, rest.residual = {};
    map_columns(device, columns, PullingBack<T, width()>{rest});
  });
}

}  // namespace jaxops::sparse
