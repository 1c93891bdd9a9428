// Cross-entropy on CUDA. A warp copies a run of rows to shared memory in 16-byte words, and a team
// of its lanes takes each row. Backward, the gradient replaces the run and is copied out.
#include "core/parallel/two_stage_sum.h"
#include "losses/cross_entropy/math.h"

namespace jaxops::losses {
namespace {

constexpr int kWarps = kSumThreads / kWarpSize;
constexpr int kMaxLaneBytes = 128;  // of a row; longer rows stay in global memory

struct Plan {
  int lanes_log2;  // of a team
  int run_bytes;   // of shared memory for each warp
  int rows_per_block;
};

// One lane's share of a row, in packs of kWidth classes.
template <typename T, int kWidth>
struct Share {
  using Real = Accumulator<T>;
  const T* logits;
  int first, end, step;

  __device__ Pack<Real, kWidth> load(int c) const {
    return widen_bits<T, kWidth>(*reinterpret_cast<const PackBits<T, kWidth>*>(logits + c));
  }

  template <typename Body>
  __device__ void visit(Body&& body) const {
#pragma unroll 4
    for (int c = first; c < end; c += step) {
      const auto pack = load(c);
#pragma unroll
      for (int i = 0; i < kWidth; ++i) body(c + i, pack.at[i]);
    }
  }

  template <typename Body>
  __device__ void transform(T* out, Body&& body) const {
#pragma unroll 2
    for (int c = first; c < end; c += step) {
      const auto pack = load(c);
      Pack<T, kWidth> result;
#pragma unroll
      for (int i = 0; i < kWidth; ++i) result.at[i] = narrow<T>(body(c + i, pack.at[i]));
      *reinterpret_cast<PackBits<T, kWidth>*>(out + c) = bit_cast<PackBits<T, kWidth>>(result);
    }
  }
};

// Who takes a row: one lane or a team, from shared memory; or a warp, from global memory.
enum class Crew { kLane, kTeam, kWarp };

template <typename T, int kWidth, Crew kCrew, bool kBackward>
__global__ void __launch_bounds__(kSumThreads, 4)
    entropy_kernel(const __grid_constant__ CrossEntropy p, const Plan plan,
                   const Smoothing<Accumulator<T>> smoothing,
                   const Sums<Accumulator<T>, kTotals> totals) {
  using Real = Accumulator<T>;
  constexpr bool kStaged = kCrew != Crew::kWarp;
  const int64_t group = grid_item();
  if (group >= p.groups) return;
  const int lanes_log2 = kCrew == Crew::kLane ? 0
                         : kStaged            ? plan.lanes_log2
                                              : ceil_log2(kWarpSize);
  // The shuffle tells the compiler that a warp's lanes agree.
  const int warp = warp_index(), lane = threadIdx.x % kWarpSize;
  const int lanes = 1 << lanes_log2, member = lane & (lanes - 1);
  const int rows_per_run = kWarpSize >> lanes_log2, team = lane >> lanes_log2;

  const int64_t first_row = int64_t{blockIdx.x} * plan.rows_per_block;
  const int own_rows = min(int64_t{plan.rows_per_block}, max(p.rows - first_row, int64_t{0}));
  const T* const logits = p.group<const T>(p.logits, group) + first_row * p.classes;
  const Real* const weights = p.group<const Real>(p.weights, group);
  const AnyInts labels = p.labels.ints(group * p.items_per_group);
  const Real* const d_out = kBackward ? p.group<const Real>(p.d_out, group) : nullptr;
  char* const out = p.group<char>(p.out, group);
  const auto weight = [&](int c) { return weights ? __ldg(weights + c) : 1; };

  Terms<Real, kTotals> terms = {};
  JAXOPS_ROLLED
  for (int done = warp * rows_per_run; done < own_rows; done += kWarps * rows_per_run) {
    const int rows = min(rows_per_run, own_rows - done);
    const bool real = team < rows;
    const int64_t row = first_row + (done + (real ? team : 0));
    const T* const run = logits + int64_t{done} * p.classes;
    T* staged = nullptr;
    if constexpr (kStaged) {
      staged = in_step_with(run, dynamic_shared<char>() + warp * plan.run_bytes);
      copy_run<true>(staged, run, rows * p.classes);
    }
    const Target<Real> target(p, weights, labels.load(row), smoothing);
    if constexpr (kStaged) await_runs();

    // A lane without a row works on stale shared memory, and drops the result.
    const Share<T, kWidth> share{kStaged ? staged + team * p.classes : run, member * kWidth,
                                 p.classes, lanes * kWidth};
    Real most = -std::numeric_limits<Real>::infinity();
    share.visit([&](int, Real z) { most = fmax(most, z); });
    most = team_max(most, lanes);
    RowSums<Real> sums;
    share.visit([&](int, Real z) { sums.exponentials += decay(z - most); });
    sums.exponentials = team_sum(sums.exponentials, lanes);
    if (target.soft != 0) {
      share.visit([&](int c, Real z) {
        sums.weights += weight(c);
        if (!kBackward) sums.weighted_logits += weighted(weight(c), z - most);
      });
      sums.weights = team_sum(sums.weights, lanes);
      if (!kBackward) sums.weighted_logits = team_sum(sums.weighted_logits, lanes);
    }

    if constexpr (kBackward) {
      RowGradient<Real> slope(p, d_out, row, target);
      slope.normalise(sums);
      T* const gradient = reinterpret_cast<T*>(out) + (first_row + done) * p.classes;
      T* const own = kStaged ? staged + team * p.classes : gradient;
      if (target.soft == 0) {
        share.transform(own, [&](int c, Real z) {
          const Real value = slope.at(c, z - most);
          return slope.live ? value : slope.blank;
        });
      } else {
        share.transform(own, [&](int c, Real z) {
          const Real value = slope.at(c, z - most, weight(c));
          return slope.live ? value : slope.blank;
        });
      }
      if constexpr (kStaged) {
        __syncwarp();
        if (in_step_with(gradient, nullptr) == in_step_with(run, nullptr)) {
          copy_run<false>(gradient, staged, rows * p.classes);
        } else {
          JAXOPS_ROLLED
          for (int i = lane; i < rows * p.classes; i += kWarpSize) gradient[i] = staged[i];
        }
      }
    } else if (real && member == 0) {
      const Real loss = sums.loss(target, widen(share.logits[target.label]) - most);
      if (p.reduced) {
        terms += totals_of(target, loss);
      } else {
        reinterpret_cast<Real*>(out)[row] = target.counts ? loss : target.blank();
      }
    }
    __syncwarp();
  }
  if (!kBackward && p.reduced) totals.add_block(group, terms);
}

template <typename T, int kWidth, bool kBackward>
void launch_entropy(const Device& device, const CrossEntropy& p, Call* call) {
  // Lanes a power of two of packs apart would meet in the banks of shared memory.
  const int64_t row_bytes = int64_t{p.classes} * sizeof(T);
  int lanes = 1;
  for (; lanes < kWarpSize; lanes *= 2) {
    const bool collide =
        p.classes % (2 * lanes * kWidth) == 0 && row_bytes >= lanes * kMaxLaneBytes / 2;
    if (row_bytes <= lanes * kMaxLaneBytes && !collide) break;
  }
  const bool staged = row_bytes <= lanes * kMaxLaneBytes;
  const int rows_per_run = kWarpSize / lanes;
  const int run_bytes =
      staged ? (ceil_div(rows_per_run * row_bytes, kWordBytes) + 1) * kWordBytes : 0;
  const auto kernel = lanes == 1 ? entropy_kernel<T, kWidth, Crew::kLane, kBackward>
                      : staged   ? entropy_kernel<T, kWidth, Crew::kTeam, kBackward>
                                 : entropy_kernel<T, kWidth, Crew::kWarp, kBackward>;

  constexpr int kRounds = 8 / sizeof(T);  // a warp takes this many runs, to pay for its start
  const int rows_per_round = kWarps * rows_per_run;
  int64_t blocks = ceil_div(p.rows, rows_per_round * kRounds);
  Sums<Accumulator<T>, kTotals> totals;
  if (!kBackward && p.reduced) {
    // Whole waves of blocks, since each of them runs long.
    const int64_t wave = resident_blocks(kernel, kSumThreads, kWarps * run_bytes);
    totals = {*call, p.out, p.groups, p.rows, std::min(blocks, 2 * wave)};
    blocks = totals.parts();
  }
  const int64_t rows_per_block = ceil_div(ceil_div(p.rows, blocks), rows_per_run) * rows_per_run;
  require(rows_per_block <= 1 << 30, "too many rows: ", p.rows);
  launch(device, kernel, item_grid(blocks, p.groups), kSumThreads, kWarps * run_bytes, p,
         Plan{ceil_log2(lanes), run_bytes, int(rows_per_block)}, Smoothing<Accumulator<T>>(p),
         totals);
  if (totals) totals.finish(device);
}

template <bool kBackward>
void dispatch_entropy(const Device& device, const CrossEntropy& p, Call* call) {
  dispatch_float(p.logits.dtype, [&](auto element) {
    using T = decltype(element);
    if constexpr (!std::is_same_v<T, double>) {
      if (p.classes % 4 == 0 && p.logits.aligned(kWordBytes) && p.out.aligned(kWordBytes)) {
        return launch_entropy<T, 4, kBackward>(device, p, call);
      }
    }
    launch_entropy<T, 1, kBackward>(device, p, call);
  });
}

}  // namespace

void cross_entropy(const Device& device, const CrossEntropy& p, Call& call) {
  dispatch_entropy<false>(device, p, &call);
}

void cross_entropy_backward(const Device& device, const CrossEntropy& p) {
  dispatch_entropy<true>(device, p, nullptr);
}

}  // namespace jaxops::losses
