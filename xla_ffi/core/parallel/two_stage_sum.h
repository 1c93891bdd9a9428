// A few sums over the elements of each item, added in an order that depends on shapes alone.
//
// An item is cut into parts, each summed by one block or task; a second stage adds the parts.
#pragma once

#include "core/ffi/call.h"
#include "core/parallel/for_each.h"
#include "core/terms.h"

#ifdef __CUDACC__
#include "core/cuda/warp.cuh"
#endif

namespace jaxops {

constexpr int kSumThreads = 256;

// The size of its scratch memory is also worked out in jaxops/_core/sums.py.
template <typename Real, int N>
class Sums {
 public:
  using Total = Terms<Real, N>;
  static constexpr int64_t kMaxParts = 2048, kLeastPerPart = 8;

  Sums() = default;

  // `totals` is (items, N). There are `wanted_parts` parts, or fewer.
  Sums(Call& call, const Batched& totals, int64_t items, int64_t elements, int64_t wanted_parts)
      : items_(items),
        parts_(std::clamp<int64_t>(std::min(wanted_parts, elements / kLeastPerPart), 1, kMaxParts)),
        totals_(totals.own_item<Total>(0)),
        partials_(parts_ > 1 ? call.scratch<Total>(items * parts_) : totals_) {}

  JAXOPS_HD explicit operator bool() const { return totals_ != nullptr; }
  JAXOPS_HD int64_t items() const { return items_; }
  JAXOPS_HD int parts() const { return parts_; }

#ifdef __CUDACC__
  // All kSumThreads threads of the block for part blockIdx.x call this, once.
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

  void finish(const Device& device) const;
#else
  // Sums over [0, elements) in each item. `body(item, begin, end)` returns a Terms<double, N>.
  template <typename Body>
  void add_stretches(const Device& device, int64_t elements, const Body& body) const {
    const int64_t stretch = ceil_div(elements, parts_);
    for_each_stretch(device, items_, parts_, 1, [&](int64_t item, int64_t part, int64_t) {
      const int64_t begin = std::min(part * stretch, elements);
      Total& partial = partials_[item * parts_ + part] = {};
      partial += body(item, begin, std::min(begin + stretch, elements));
    });
    for (int64_t item = 0; parts_ > 1 && item < items_; ++item) {
      Terms<double, N> sum = {};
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
__global__ void __launch_bounds__(kSumThreads) add_parts_kernel(const Sums<Real, N> sums) {
  if (grid_item() < sums.items()) sums.add_parts(grid_item());
}

template <typename Real, int N>
void Sums<Real, N>::finish(const Device& device) const {
  if (parts_ == 1) return;
  launch(device, add_parts_kernel<Real, N>, item_grid(1, items_), kSumThreads, 0, *this);
}
#endif

}  // namespace jaxops
