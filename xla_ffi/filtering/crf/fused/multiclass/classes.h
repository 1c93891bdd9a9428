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

// A thread counts its own packs from 0.
class Classes {
 public:
#ifdef __CUDACC__
  struct Row {
    Pack at[1];
  };

  __device__ Classes(const StepParams& p, int lanes)
      : count_(p.classes), width_(p.width), lanes_(lanes), lane_(threadIdx.x & (lanes - 1)) {}

  __device__ int packs() const { return 1; }
  __device__ int first_class(int) const { return lane_ * kPackClasses; }
  // Over the threads that share the voxel.
  __device__ float total(float own) const { return lane_group_sum(own, lanes_); }
  __device__ float greatest(float own) const { return lane_group_max(own, lanes_); }
  // The barrier orders the store after the group's reads of that place.
  __device__ void store_total(float& place, float own) const {
    const float sum = total(own);
    __syncwarp();
    if (lane_ == 0) place = sum;
  }
  // Any thread's pack of a row.
  __device__ Pack any_pack(const Row& row, int pack) const {
    return pack_of(
        [&](int c) { return __shfl_sync(kFullWarpMask, row.at[0].at[c], pack, lanes_); });
  }

  // Pack i of row `number`, or zeros if not `enabled`. The kernel must not write to these rows.
  __device__ Pack load(const float* rows, unsigned number, int i, bool enabled = true) const {
    return load_vector<kPackClasses>(address(rows, number, i), enabled && has(i));
  }
  // The same for rows that it does write to.
  __device__ Pack reload(const float* rows, unsigned number, int i, bool enabled = true) const {
    uint4 bits = {};
    load_early_if(bits, address(rows, number, i), enabled && has(i));
    return bit_cast<Pack>(bits);
  }
  __device__ void store(float* rows, unsigned number, const Row& row) const {
    if (has(0)) store_vector(address(rows, number, 0), row.at[0]);
  }
#else
  struct Row {
    Pack at[kMaxClasses / kPackClasses];
  };

  explicit Classes(const StepParams& p) : count_(p.classes), width_(p.width) {}

  int packs() const { return width_ / kPackClasses; }
  int first_class(int i) const { return i * kPackClasses; }
  float total(float own) const { return own; }
  float greatest(float own) const { return own; }
  void store_total(float& place, float own) const { place = own; }
  Pack any_pack(const Row& row, int pack) const { return row.at[pack]; }

  Pack load(const float* rows, unsigned number, int i, bool enabled = true) const {
    return enabled ? *reinterpret_cast<const Pack*>(address(rows, number, i)) : Pack{};
  }
  Pack reload(const float* rows, unsigned number, int i, bool enabled = true) const {
    return load(rows, number, i, enabled);
  }
  void store(float* rows, unsigned number, const Row& row) const {
    for (int i = 0; i < packs(); ++i)
      *reinterpret_cast<Pack*>(address(rows, number, i)) = row.at[i];
  }
#endif

  // A spare lane of a group has no pack.
  JAXOPS_COLLECTIVE bool has(int i) const { return first_class(i) < width_; }

  // The handler has checked that these offsets fit 32 bits.
  template <typename Float>
  JAXOPS_COLLECTIVE Float* address(Float* rows, unsigned number, int i) const {
    return rows + (number * width_ + first_class(i));
  }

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
    return total(own_sum(term));
  }

  // The caller's arrays are (points, classes). A row has `padding` after the last class.
  JAXOPS_COLLECTIVE Row load_unpadded(const float* array, const Point& point, float padding) const {
    const float* const own = array + point.index * count_;
    return row([&](int i) {
      return pack_of([&](int c) {
        const int number = first_class(i) + c;
        return number >= count_ ? padding : point.is_real ? own[number] : 0;
      });
    });
  }
  JAXOPS_COLLECTIVE void store_unpadded(float* array, const Point& point, const Row& row) const {
    float* const own = array + point.index * count_;
    for (int i = 0; i < packs(); ++i) {
      JAXOPS_UNROLL
      for (int c = 0; c < kPackClasses; ++c) {
        if (point.is_real && first_class(i) + c < count_) own[first_class(i) + c] = row.at[i].at[c];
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
  const int count_, width_;
#ifdef __CUDACC__
  const int lanes_, lane_;
#endif
};

}  // namespace jaxops::filtering
