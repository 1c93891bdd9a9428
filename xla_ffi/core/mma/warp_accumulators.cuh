// A warp's 16 rows of tensor-core accumulators, as an epilogue sees them.
//
// An MMA gives a lane two adjacent columns out of every eight, in two rows. If the columns of the B
// operand are permuted by `operand_column`, those become a longer *run* of adjacent output columns,
// and the epilogue stores whole vectors.
#pragma once

#include "core/cuda/launch.cuh"
#include "core/mma/operand_tile.cuh"

namespace jaxops {

constexpr int kUnpermutedRun = 2, kLongestRun = 8;

// The output column that belongs in place `index` of the B operand.
JAXOPS_HD int operand_column(int index, int run) {
  const int within = index % (4 * run);
  return index - within + within % 8 / 2 * run + within / 8 * 2 + within % 2;
}

// `columns` is a multiple of four runs.
template <typename T, int columns, int run>
struct WarpAccumulators {
  static constexpr int kCount = columns / 2;
  static constexpr int kWidth = std::min<int>(run, sizeof(uint4) / sizeof(T));  // of a vector

  float at[kCount] = {};  // in the MMA's order: four for each eight columns

  // Calls visit(r, column, accumulator) on this lane's accumulators. They lie in the MMA's rows
  // `lane / 4 + 8 * r`, for r = 0 and 1.
  template <typename Visit>
  __device__ void for_each(Visit&& visit) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) visit(i / 2 % 2, column_of(i), at[i]);
  }

  // Calls update(column, vectors) for this lane's vectors, in both its rows.
  template <typename Update>
  __device__ void update_vectors(Update&& update) {
#pragma unroll
    for (int i = 0; i < kCount; i += 2 * kWidth) {
      Vector<float, kWidth> vectors[] = {vector_at(i), vector_at(i + 2)};
      update(column_of(i), vectors);
#pragma unroll
      for (int c = 0; c < 2 * kWidth; ++c)
        at[in_vector(i + c / kWidth * 2, c % kWidth)] = vectors[c / kWidth].at[c % kWidth];
    }
  }

  // Stores the first `width` columns of this lane's two rows, unless they are null.
  template <typename Out>
  __device__ void store_vectors(Out* const (&rows)[2], int width) const {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int left = (rows[r] ? width : 0) - column_of(0);
      Out* const row = opaque(rows[r] + column_of(0));
#pragma unroll
      for (int i = 2 * r; i < kCount; i += 2 * kWidth) {
        if (offset_of(i) < left) store_vector(row + offset_of(i), vector_at(i));
      }
    }
  }

  // The same for rows that do not hold whole vectors.
  __device__ void store_elements(T* const (&rows)[2], int width) {
    for_each([&](int r, int column, float accumulator) {
      if (rows[r] && column < width) rows[r][column] = narrow<T>(accumulator);
    });
  }

 private:
  // The output column of an accumulator, counted from the lane's first.
  __device__ static constexpr int offset_of(int accumulator) {
    return accumulator / (2 * run) * (4 * run) + accumulator % (2 * run) / 4 * 2 + accumulator % 2;
  }
  __device__ static int column_of(int accumulator) {
    return threadIdx.x % 4 * run + offset_of(accumulator);
  }
  __device__ static constexpr int in_vector(int first, int c) { return first + c / 2 * 4 + c % 2; }

  __device__ Vector<float, kWidth> vector_at(int first) const {
    Vector<float, kWidth> vector;
#pragma unroll
    for (int c = 0; c < kWidth; ++c) vector.at[c] = at[in_vector(first, c)];
    return vector;
  }
};

}  // namespace jaxops
