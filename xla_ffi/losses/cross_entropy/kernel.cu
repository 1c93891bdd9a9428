// Cross-entropy on CUDA, parallel over rows. The kernel is bound by memory.
//
// Rows are short and of any length, so loading them directly would be uncoalesced. Instead a warp
// copies a *run* of adjacent rows to shared memory in 16-byte vectors, and then a lane group takes
// each row. The backward pass recomputes the softmax, replaces the run with its gradient, and
// copies that out.
#include "core/parallel/two_stage_sum.h"
#include "losses/cross_entropy/math.h"

namespace jaxops::losses {
namespace {

constexpr int kWarps = kSumThreads / kWarpSize;
constexpr int kMaxLaneBytes = 128;  // of a row; longer rows stay in global memory

struct Plan {
  int lanes_log2;  // of the lane group that takes a row
  int run_bytes;   // of shared memory for each warp
  int rows_per_block;
};

// One lane's part of a row: vectors of kWidth classes, `step` classes apart.
template <typename T, int kWidth>
struct RowSlice {
  using Real = Accumulator<T>;
  const T* logits;
  int first, end, step;

  __device__ Vector<Real, kWidth> load(int c) const {
    return widen_bits<T, kWidth>(*reinterpret_cast<const VectorBits<T, kWidth>*>(logits + c));
  }

  template <typename Body>
  __device__ void visit(Body&& body) const {
#pragma unroll 4
    for (int c = first; c < end; c += step) {
      const auto vector = load(c);
#pragma unroll
      for (int i = 0; i < kWidth; ++i) body(c + i, vector.at[i]);
    }
  }

  template <typename Body>
  __device__ void transform(T* out, Body&& body) const {
#pragma unroll 2
    for (int c = first; c < end; c += step) {
      const auto vector = load(c);
      Vector<T, kWidth> result;
#pragma unroll
      for (int i = 0; i < kWidth; ++i) result.at[i] = narrow<T>(body(c + i, vector.at[i]));
      *reinterpret_cast<VectorBits<T, kWidth>*>(out + c) = bit_cast<VectorBits<T, kWidth>>(result);
    }
  }
};

// Who takes a row: one lane or a lane group, from shared memory; or, for a long row, a whole warp,
// from global memory.
enum class RowOwner { kLane, kLaneGroup, kWarp };

// The softmax's statistics, reduced over the `lanes` lanes that share a row. Sets `max_logit`, and
// returns the sums over the logits less that maximum. weight(c) gives a class's weight.
template <bool kBackward, typename T, int kWidth, typename Weight>
__device__ __forceinline__ RowSums<Accumulator<T>> reduce_row(const RowSlice<T, kWidth>& slice,
                                                              const Target<Accumulator<T>>& target,
                                                              const Weight& weight, int lanes,
                                                              Accumulator<T>& max_logit) {
  using Real = Accumulator<T>;
  max_logit = -std::numeric_limits<Real>::infinity();
  slice.visit([&](int, Real z) { max_logit = fmax(max_logit, z); });
  max_logit = lane_group_max(max_logit, lanes);
  RowSums<Real> sums;
  slice.visit([&](int, Real z) { sums.exponentials += exp_nonpositive(z - max_logit); });
  sums.exponentials = lane_group_sum(sums.exponentials, lanes);
  if (target.soft != 0) {
    slice.visit([&](int c, Real z) {
      sums.weights += weight(c);
      if (!kBackward) sums.weighted_logits += weighted(weight(c), z - max_logit);
    });
    sums.weights = lane_group_sum(sums.weights, lanes);
    if (!kBackward) sums.weighted_logits = lane_group_sum(sums.weighted_logits, lanes);
  }
  return sums;
}

// A warp copies a run's gradient from shared memory. `logits` is where the run came from: if the
// two are aligned alike, the copy can move whole vectors.
template <typename T>
__device__ __forceinline__ void store_run(T* gradient, const T* staged, const T* logits, int count,
                                          int lane) {
  __syncwarp();
  if (aligned_like(gradient, nullptr) == aligned_like(logits, nullptr)) {
    warp_copy<false>(gradient, staged, count);
  } else {
    JAXOPS_NO_UNROLL
    for (int i = lane; i < count; i += kWarpSize) gradient[i] = staged[i];
  }
}

// A block takes `plan.rows_per_block` adjacent rows of a group, and its warps take runs in turn.
template <typename T, int kWidth, RowOwner kOwner, bool kBackward>
__global__ void __launch_bounds__(kSumThreads, 4)
    entropy_kernel(const __grid_constant__ CrossEntropyParams p, const Plan plan,
                   const Smoothing<Accumulator<T>> smoothing,
                   const TwoStageSum<Accumulator<T>, kTotals> totals) {
  using Real = Accumulator<T>;
  constexpr bool kStaged = kOwner != RowOwner::kWarp;
  const int64_t group = grid_item();
  if (group >= p.groups) return;
  const int lanes_log2 = kOwner == RowOwner::kLane ? 0
                         : kStaged                 ? plan.lanes_log2
                                                   : ceil_log2(kWarpSize);

  const int warp = warp_index(), lane = threadIdx.x % kWarpSize;
  const int lanes = 1 << lanes_log2, lane_in_group = lane & (lanes - 1);
  const int rows_per_run = kWarpSize >> lanes_log2, row_in_run = lane >> lanes_log2;

  const int64_t first_row = int64_t{blockIdx.x} * plan.rows_per_block;
  const int own_rows = min(int64_t{plan.rows_per_block}, max(p.rows - first_row, int64_t{0}));
  const T* const logits = p.group<const T>(p.logits, group) + first_row * p.classes;
  const Real* const weights = p.group<const Real>(p.weights, group);
  const AnyInts labels = p.labels.ints(group * p.items_per_group);
  const Real* const d_out = kBackward ? p.group<const Real>(p.d_out, group) : nullptr;
  char* const out = p.group<char>(p.out, group);
  const auto weight = [&](int c) { return weights ? __ldg(weights + c) : 1; };

  Array<Real, kTotals> terms = {};
  JAXOPS_NO_UNROLL
  for (int done = warp * rows_per_run; done < own_rows; done += kWarps * rows_per_run) {
    const int rows = min(rows_per_run, own_rows - done);
    const bool has_row = row_in_run < rows;
    const int64_t row = first_row + (done + (has_row ? row_in_run : 0));
    const T* const run = logits + int64_t{done} * p.classes;
    // Stage the run, and read the label while the copy is in flight.
    T* staged = nullptr;
    if constexpr (kStaged) {
      staged = aligned_like(run, dynamic_shared<char>() + warp * plan.run_bytes);
      warp_copy<true>(staged, run, rows * p.classes);
      // The forward pass on logits of 32 bits or more is bound by reading them. So each lane also
      // prefetches one cache line of the warp's next run.
      const int next_run = done + kWarps * rows_per_run;
      const int line_start = lane * (kMaxLaneBytes / sizeof(T));
      if (!kBackward && sizeof(T) > 2 &&
          line_start < std::clamp(own_rows - next_run, 0, rows) * p.classes)
        prefetch(logits + int64_t{next_run} * p.classes + line_start);
    }
    const Target<Real> target(p, weights, labels.load(row), smoothing);
    if constexpr (kStaged) wait_warp_copies();

    // A lane without a row works on stale shared memory, and drops the result.
    const RowSlice<T, kWidth> slice{kStaged ? staged + row_in_run * p.classes : run,
                                    lane_in_group * kWidth, p.classes, lanes * kWidth};
    Real max_logit;
    const RowSums<Real> sums = reduce_row<kBackward>(slice, target, weight, lanes, max_logit);

    // Write the row's gradient, or its loss.
    if constexpr (kBackward) {
      RowGradient<Real> row_gradient(p, d_out, row, target);
      row_gradient.normalise(sums);
      T* const gradient = reinterpret_cast<T*>(out) + (first_row + done) * p.classes;
      T* const own = kStaged ? staged + row_in_run * p.classes : gradient;
      if (target.soft == 0) {
        slice.transform(own, [&](int c, Real z) {
          const Real value = row_gradient.at(c, z - max_logit);
          return row_gradient.live ? value : row_gradient.fill_value;
        });
      } else {
        slice.transform(own, [&](int c, Real z) {
          const Real value = row_gradient.at(c, z - max_logit, weight(c));
          return row_gradient.live ? value : row_gradient.fill_value;
        });
      }
      if constexpr (kStaged) store_run(gradient, staged, run, rows * p.classes, lane);
    } else if (has_row && lane_in_group == 0) {
      const Real loss = sums.loss(target, widen(slice.logits[target.label]) - max_logit);
      if (p.reduced) {
        terms += totals_of(target, loss);
      } else {
        reinterpret_cast<Real*>(out)[row] = target.counts ? loss : target.fill_value();
      }
    }
    __syncwarp();
  }
  if (!kBackward && p.reduced) totals.add_block(group, terms);
}

template <typename T, int kWidth, bool kBackward>
void launch_entropy(const Device& device, const CrossEntropyParams& p, Call* call) {
  // Take the fewest lanes for a row that leave each at most kMaxLaneBytes. Where rows are a power
  // of two of vectors apart, few lanes for a row would mean bank conflicts, so those get more.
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
      staged ? (ceil_div(rows_per_run * row_bytes, kVectorBytes) + 1) * kVectorBytes : 0;
  const auto kernel = lanes == 1 ? entropy_kernel<T, kWidth, RowOwner::kLane, kBackward>
                      : staged   ? entropy_kernel<T, kWidth, RowOwner::kLaneGroup, kBackward>
                                 : entropy_kernel<T, kWidth, RowOwner::kWarp, kBackward>;

  constexpr int kRunsPerWarp = 8 / sizeof(T);  // to amortise a warp's prologue
  const int rows_per_round = kWarps * rows_per_run;
  int64_t blocks = ceil_div(p.rows, rows_per_round * kRunsPerWarp);
  TwoStageSum<Accumulator<T>, kTotals> totals;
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
void dispatch_entropy(const Device& device, const CrossEntropyParams& p, Call* call) {
  dispatch_float(p.logits.dtype, [&](auto element) {
    using T = decltype(element);
    if constexpr (!std::is_same_v<T, double>) {
      if (p.classes % 4 == 0 && p.logits.aligned(kVectorBytes) && p.out.aligned(kVectorBytes)) {
        return launch_entropy<T, 4, kBackward>(device, p, call);
      }
    }
    launch_entropy<T, 1, kBackward>(device, p, call);
  });
}

}  // namespace

void cross_entropy(const Device& device, const CrossEntropyParams& p, Call& call) {
  dispatch_entropy<false>(device, p, &call);
}

void cross_entropy_backward(const Device& device, const CrossEntropyParams& p) {
  dispatch_entropy<true>(device, p, nullptr);
}

}  // namespace jaxops::losses
