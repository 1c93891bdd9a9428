// A deterministic two-stage reduction: N sums over the elements of each item.
//
// An item's elements are cut into parts. In the first stage, one block or CPU task sums each part
// into scratch memory. The second stage adds up the parts. There are no atomics, so the order of
// the additions depends on the shapes alone.
#pragma once

#include "core/ffi/call.h"
#include "core/parallel/for_each.h"
#include "core/vector.h"

#ifdef __CUDACC__
#include "core/cuda/warp.cuh"
#endif

namespace jaxops {

constexpr int kSumThreads = 256;

// jaxops/_src/core/reductions.py sizes its scratch memory.
template <typename Real, int N>
class TwoStageSum {
 public:
  using Total = Array<Real, N>;
  static constexpr int64_t kMaxParts = 2048, kMinElementsPerPart = 8;

  TwoStageSum() = default;

  // `totals` is (items, N). There are `preferred_parts` parts, or fewer.
  TwoStageSum(Call& call, const Batched& totals, int64_t items, int64_t elements,
              int64_t preferred_parts)
      : items_(items),
        parts_(std::clamp<int64_t>(std::min(preferred_parts, elements / kMinElementsPerPart), 1,
                                   kMaxParts)),
        totals_(totals.contiguous_item<Total>(0)),
        partials_(parts_ > 1 ? call.scratch<Total>("partial_sums", items * parts_) : totals_) {}

  JAXOPS_HD explicit operator bool() const { return totals_ != nullptr; }
  JAXOPS_HD int64_t items() const { return items_; }
  JAXOPS_HD int parts() const { return parts_; }

#ifdef __CUDACC__
  // The first stage. All kSumThreads threads of the block for part blockIdx.x call this once, each
  // with the sum of its own elements.
  __device__ void add_block(int64_t item, const Total& terms) const {
    store_block_sum(terms, partials_[item * parts_ + blockIdx.x]);
  }

  __device__ void add_parts(int64_t item) const {
    Total sum = {};
#pragma unroll 4
    for (int part = threadIdx.x; part < parts_; part += kSumThreads) {
      sum += partials_[item * parts_ + part];
    }
    store_block_sum(sum, totals_[item]);
  }

  // Launches the second stage.
  void finish(const Device& device) const;
#else
  // Runs both stages over [0, elements) in each item. body(item, begin, end) returns the sums of a
  // range, as an Array<double, N>.
  template <typename Body>
  void sum_ranges(const Device& device, int64_t elements, const Body& body) const {
    const int64_t range_length = ceil_div(elements, parts_);
    for_each_range(device, items_, parts_, 1, [&](int64_t item, int64_t part, int64_t) {
      const int64_t begin = std::min(part * range_length, elements);
      Total& partial = partials_[item * parts_ + part] = {};
      partial += body(item, begin, std::min(begin + range_length, elements));
    });
    for (int64_t item = 0; parts_ > 1 && item < items_; ++item) {
      Array<double, N> sum = {};
      for (int part = 0; part < parts_; ++part) sum += partials_[item * parts_ + part];
      (totals_[item] = {}) += sum;
    }
  }
#endif

 private:
#ifdef __CUDACC__
  static __device__ void store_block_sum(const Total& terms, Total& out) {
    const Real sum = block_sums<kSumThreads>(terms);
    if (threadIdx.x < N) out.at[threadIdx.x] = sum;
  }
#endif

  int64_t items_ = 0;
  int parts_ = 0;
  Total *totals_ = nullptr, *partials_ = nullptr;
};

#ifdef __CUDACC__
template <typename Real, int N>
__global__ void __launch_bounds__(kSumThreads) add_parts_kernel(const TwoStageSum<Real, N> sums) {
  if (grid_item() < sums.items()) sums.add_parts(grid_item());
}

template <typename Real, int N>
void TwoStageSum<Real, N>::finish(const Device& device) const {
  if (parts_ == 1) return;
  launch(device, add_parts_kernel<Real, N>, item_grid(1, items_), kSumThreads, 0, *this);
}
#endif

}  // namespace jaxops
