// A voxel's classes, as the threads of a step divide them.
//
// A *row* has a number for each class, in *packs* of four that are read as one vector. On a GPU a
// lane group takes a voxel, with one pack for each lane, so that it reads a table's row from one or
// two cache lines. On the CPU a thread has all the packs.
#pragma once

#include "core/vector.h"
#include "filtering/crf/fused/params.h"

// JAXOPS_COLLECTIVE marks a function that all the threads of a voxel call together.
#ifdef __CUDACC__
#include "core/cuda/warp.cuh"
#define JAXOPS_COLLECTIVE __device__ __forceinline__
#else
#define JAXOPS_COLLECTIVE inline
#endif

namespace jaxops::filtering {

using Pack = Vector<float, kPackClasses>;

// The pack of element(0) to element(3).
template <typename Element>
JAXOPS_COLLECTIVE Pack pack_of(const Element& element) {
  return {{element(0), element(1), element(2), element(3)}};
}

// A thread counts its own packs from 0. A spare lane of a group reads the last pack again, stores
// nothing, and has no part in any sum.
class Classes {
 public:
#ifdef __CUDACC__
  struct Row {
    Pack at[1];
  };

  __device__ Classes(const StepParams& p, int lanes)
      : count_(p.classes),
        width_(p.width),
        lanes_(lanes),
        lane_(threadIdx.x & (lanes - 1)),
        row_bytes_(p.width * unsigned{sizeof(float)}) {}

  __device__ int packs() const { return 1; }
  __device__ int first_class(int) const { return lane_ * kPackClasses; }
  __device__ bool is_spare() const { return first_class(0) >= width_; }
  __device__ bool is_first_thread() const { return lane_ == 0; }

  // Adds up each of the first `count` sums over the threads that share the voxel.
  template <int kSums>
  __device__ __forceinline__ void total(float (&sums)[kSums], int count = kSums) const {
#pragma unroll
    for (float& sum : sums) sum = is_spare() ? 0 : sum;
    butterfly([&](int step) {
#pragma unroll
      for (int j = 0; j < kSums; ++j) {
        if (j < count) sums[j] += __shfl_xor_sync(kFullWarpMask, sums[j], step);
      }
    });
  }
  __device__ float greatest(float own) const {
    butterfly([&](int step) { own = fmaxf(own, __shfl_xor_sync(kFullWarpMask, own, step)); });
    return own;
  }
  __device__ void synchronise() const { __syncwarp(); }
  // Any thread's pack of a row.
  __device__ Pack any_pack(const Row& row, int pack) const {
    return pack_of(
        [&](int c) { return __shfl_sync(kFullWarpMask, row.at[0].at[c], pack, lanes_); });
  }

  // Pack i of row `number`. The kernel must not write to these rows.
  __device__ Pack load(const float* rows, unsigned number, int i) const {
    return bit_cast<Pack>(__ldg(reinterpret_cast<const uint4*>(address(rows, number, i))));
  }
  // The same for rows that it does write to.
  __device__ Pack reload(const float* rows, unsigned number, int i) const {
    const float* const own = address(rows, number, i);
    __builtin_assume(__isGlobal(own));
    return *reinterpret_cast<const Pack*>(own);
  }
  __device__ void store(float* rows, unsigned number, const Row& row) const {
    if (!is_spare()) store_vector(address(rows, number, 0), row.at[0]);
  }

  // Counting in bytes makes it one instruction for each row.
  template <typename Float>
  __device__ Float* address(Float* rows, unsigned number, int) const {
    using Byte = std::conditional_t<std::is_const_v<Float>, const char, char>;
    Byte* const first =
        reinterpret_cast<Byte*>(opaque(rows + min(first_class(0), width_ - kPackClasses)));
    return reinterpret_cast<Float*>(first + uint64_t{number} * row_bytes_);
  }
#else
  struct Row {
    Pack at[kMaxClasses / kPackClasses];
  };

  explicit Classes(const StepParams& p) : count_(p.classes), width_(p.width) {}

  int packs() const { return width_ / kPackClasses; }
  int first_class(int i) const { return i * kPackClasses; }
  bool is_first_thread() const { return true; }

  template <int kSums>
  void total(float (&)[kSums], int = kSums) const {}
  float greatest(float own) const { return own; }
  void synchronise() const {}
  Pack any_pack(const Row& row, int pack) const { return row.at[pack]; }

  Pack load(const float* rows, unsigned number, int i) const {
    return *reinterpret_cast<const Pack*>(address(rows, number, i));
  }
  Pack reload(const float* rows, unsigned number, int i) const { return load(rows, number, i); }
  void store(float* rows, unsigned number, const Row& row) const {
    for (int i = 0; i < packs(); ++i)
      *reinterpret_cast<Pack*>(address(rows, number, i)) = row.at[i];
  }

  template <typename Float>
  Float* address(Float* rows, unsigned number, int i) const {
    return rows + size_t{number} * width_ + first_class(i);
  }
#endif

  // The row whose pack i is make(i).
  template <typename Make>
  JAXOPS_COLLECTIVE Row row(const Make& make) const {
    Row made;
    made.at[0] = make(0);
    for (int i = 1; i < packs(); ++i) made.at[i] = make(i);
    return made;
  }
  JAXOPS_COLLECTIVE Row zeros() const {
    return row([](int) { return Pack{}; });
  }

  // This thread's part of the sum of the elements of term(i), which is a pack.
  template <typename Term>
  JAXOPS_COLLECTIVE float own_sum(const Term& term) const {
    Pack sum = term(0);
    for (int i = 1; i < packs(); ++i) sum += term(i);
    return (sum.at[0] + sum.at[1]) + (sum.at[2] + sum.at[3]);
  }
  template <typename Term>
  JAXOPS_COLLECTIVE float sum(const Term& term) const {
    float sums[] = {own_sum(term)};
    total(sums);
    return sums[0];
  }

  // The caller's arrays are (points, classes). A row has `padding` after the last class. A place
  // that pads a tile has a negative `point`, and reads zeros.
  JAXOPS_COLLECTIVE Row load_unpadded(const float* array, int point, float padding) const {
    return row([&](int i) {
      const float* const own = unpadded_address(array, point, i);
      return pack_of([&](int c) {
        const bool is_class = first_class(i) + c < count_;
        float value = is_class ? 0 : padding;
        if (is_class & (point >= 0)) value = own[c];
        return value;
      });
    });
  }
  JAXOPS_COLLECTIVE void store_unpadded(float* array, int point, const Row& row) const {
    for (int i = 0; i < packs(); ++i) {
      float* const own = unpadded_address(array, point, i);
      JAXOPS_UNROLL
      for (int c = 0; c < kPackClasses; ++c) {
        if (point >= 0 && first_class(i) + c < count_) own[c] = row.at[i].at[c];
      }
    }
  }

  // Sets `row` to row @ matrix, for a matrix of (width, width).
  JAXOPS_COLLECTIVE void multiply(Row& row, const float* matrix) const {
    Row product = zeros();
    JAXOPS_NO_UNROLL
    for (int first = 0; first < width_; first += kPackClasses) {
      const Pack factors = any_pack(row, first / kPackClasses);
      for (int i = 0; i < packs(); ++i) {
        JAXOPS_UNROLL
        for (int c = 0; c < kPackClasses; ++c)
          multiply_add(product.at[i], factors.at[c], load(matrix, first + c, i));
      }
    }
    for (int i = 0; i < packs(); ++i) row.at[i] = product.at[i];
  }

 private:
  // The handler has checked that this offset fits 32 bits.
  template <typename Float>
  JAXOPS_COLLECTIVE Float* unpadded_address(Float* array, int point, int i) const {
    Float* const own = opaque(array + unsigned(std::max(point, 0) * count_ + first_class(i)));
#ifdef __CUDACC__
    __builtin_assume(__isGlobal(own));
#endif
    return own;
  }

  const int count_, width_;
#ifdef __CUDACC__
  // Calls exchange(step) for each stage of a reduction over the lane group.
  template <typename Exchange>
  __device__ __forceinline__ void butterfly(const Exchange& exchange) const {
#pragma unroll
    for (int step = 1; step < kWarpSize; step *= 2) {
      if (step >= lanes_) break;
      exchange(step);
    }
  }

  const int lanes_, lane_;
  const unsigned row_bytes_;
#endif
};

}  // namespace jaxops::filtering
