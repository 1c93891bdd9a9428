// N deterministic sums over the elements of each item, as a loss needs.
//
// An item's elements are cut into parts. This file has the first stage, in which one block or CPU
// task sums each part. partials.h has the second.
#pragma once

#include "core/ffi/call.h"
#include "core/parallel/partials.h"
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
      : totals_(totals.contiguous_item<Real>(0)) {
    const int parts = std::clamp<int64_t>(std::min(preferred_parts, elements / kMinElementsPerPart),
                                          1, kMaxParts);
    // A single part is the total already.
    Real* const data = parts > 1 ? call.scratch<Real>("partial_sums", items * parts * N) : totals_;
    partials_ = {reinterpret_cast<Sum<Real>*>(data), items, parts, N};
  }

  JAXOPS_HD explicit operator bool() const { return totals_ != nullptr; }
  JAXOPS_HD int64_t items() const { return partials_.items; }
  JAXOPS_HD int parts() const { return partials_.parts; }

#ifdef __CUDACC__
  // The first stage. All kSumThreads threads of the block for part blockIdx.x call this once, each
  // with the sum of its own elements.
  __device__ void add_block(int64_t item, const Total& terms) const {
    const Real sum = block_sums<kSumThreads>(terms);
    if (threadIdx.x < N) partials_.of(item, blockIdx.x)[threadIdx.x] = {sum};
  }
#else
  // Runs both stages over [0, elements) in each item. body(item, begin, end) returns the sums of a
  // range, as an Array<double, N>.
  template <typename Body>
  void sum_ranges(const Device& device, int64_t elements, const Body& body) const {
    const int64_t range_length = ceil_div(elements, parts());
    for_each_range(device, items(), parts(), 1, [&](int64_t item, int64_t part, int64_t) {
      const int64_t begin = std::min(part * range_length, elements);
      const auto sums = body(item, begin, std::min(begin + range_length, elements));
      for (int i = 0; i < N; ++i) partials_.of(item, part)[i] = {Real(sums.at[i])};
    });
    finish(device);
  }
#endif

  // The second stage.
  void finish(const Device& device) const {
    if (parts() > 1) add_parts(device, partials_, totals_);
  }

 private:
  Real* totals_ = nullptr;
  Partials<Sum<Real>> partials_{};
};

}  // namespace jaxops
