// The transpose of bilinear sampling, with few atomics: for each row of a cotangent, each of its
// samples and each corner,
//   out[pixel, :] += weight * cotangent[row, :].
//
// One global atomic for each term would bound the time, and neighbouring rows share most of their
// pixels. So a block takes a *tile* of rows, and bins their terms by pixel with a counting sort in
// shared memory. It adds up each run of terms on one pixel in registers, and issues one atomic for
// the run. Pixels that share a bin only break each other's runs, so the samples may lie anywhere.
#pragma once

#include <cub/block/block_scan.cuh>

#include "core/cuda/launch.cuh"
#include "core/cuda/vector_access.cuh"
#include "core/math/bilinear_cell.h"

namespace jaxops {

constexpr int kScatterThreads = 256;
constexpr int kScatterRowBits = 7, kScatterTileRows = 1 << kScatterRowBits;

template <typename T>
struct ScatterTile {
  const T* cotangent;  // the tile's first row
  Accumulator<T>* out;
  unsigned stride;  // in elements, between rows of the cotangent and between pixels alike
  int rows, channels;
  int64_t samples_per_row;

  __device__ uint64_t offset(unsigned row_or_pixel) const {
    return uint64_t{stride} * row_or_pixel;
  }
};

// Whether `binned_scatter` serves. A term's pixel and row must fit one word.
inline bool suits_binned_scatter(DType dtype, int channels, int64_t pixels, bool is_aligned) {
  return dtype != DType::kFloat64 && is_aligned && channels % 4 == 0 &&
         pixels <= int64_t{1} << (32 - kScatterRowBits);
}

namespace binning {

// A *round* sorts four samples of each row: two for each thread.
constexpr int kRoundSamples = 4, kOwnSamples = kScatterTileRows * kRoundSamples / kScatterThreads;
constexpr int kRoundTerms = kScatterTileRows * kRoundSamples * kCellCorners;
// The modulus is prime, so that the rows of an image whose width is a power of two do not collide.
constexpr int kBins = 2048, kBinModulus = 2039, kOwnBins = kBins / kScatterThreads;
// Channels go in *slabs* of one cache line, which a group of lanes covers with a vector each.
constexpr int kWidth = 4, kSlabLanes = 8, kSlabChannels = kWidth * kSlabLanes;
constexpr int kGroups = kScatterThreads / kSlabLanes;

struct alignas(8) Term {
  unsigned key;  // the pixel, and below it the row
  float weight;
};

using Scan = cub::BlockScan<int, kScatterThreads, cub::BLOCK_SCAN_WARP_SCANS>;

struct Shared {
  Vector<int, kOwnBins> bins[kScatterThreads];  // their counts, and then their starts
  Term terms[kRoundTerms];
  Vector<float, kWidth> cotangent[kScatterTileRows][kSlabLanes];
  Scan::TempStorage scan;
};

// Sorts the terms of the samples from `first` on, and returns their number. A barrier must follow.
template <typename T, typename Sample>
__device__ __forceinline__ int sort_round(const ScatterTile<T>& tile, const Sample& sample,
                                          int64_t first, Shared& shared) {
  int* const bins = reinterpret_cast<int*>(shared.bins);
  const auto row_of = [](int i) { return (i * kScatterThreads + threadIdx.x) / kRoundSamples; };
  const int64_t index = first + threadIdx.x % kRoundSamples;
  BilinearTerms<float> own[kOwnSamples];
#pragma unroll
  for (int i = 0; i < kOwnSamples; ++i) {
    if (row_of(i) < tile.rows && index < tile.samples_per_row) own[i] = sample(row_of(i), index);
  }
  const auto for_each_term = [&](const auto& body) {
#pragma unroll
    for (int i = 0; i < kOwnSamples; ++i) {
#pragma unroll
      for (int k = 0; k < kCellCorners; ++k) {
        const int pixel = own[i].pixels.at[k];
        if (pixel != kAbsentPixel) body(i, k, unsigned(pixel));
      }
    }
  };

  shared.bins[threadIdx.x] = {};
  __syncthreads();
  int places[kOwnSamples][kCellCorners], total;
  for_each_term([&](int i, int k, unsigned pixel) {
    places[i][k] = atomicAdd(bins + pixel % kBinModulus, 1);
  });
  __syncthreads();
  Vector<int, kOwnBins> counts = shared.bins[threadIdx.x];
  Scan(shared.scan).ExclusiveSum(counts.at, counts.at, total);
  shared.bins[threadIdx.x] = counts;
  __syncthreads();
  for_each_term([&](int i, int k, unsigned pixel) {
    shared.terms[bins[pixel % kBinModulus] + places[i][k]] = {pixel << kScatterRowBits | row_of(i),
                                                              own[i].weights.at[k]};
  });
  return total;
}

// Each group of lanes takes an equal share of the sorted terms. Its length is odd, so that the
// groups of a warp read different banks.
template <typename T>
__device__ __forceinline__ void add_runs(const ScatterTile<T>& tile, const Shared& shared,
                                         int total, int channel) {
  const int share = ceil_div(total, kGroups) | 1, begin = threadIdx.x / kSlabLanes * share;
  const int end = min(begin + share, total);
  if (begin >= end || channel >= tile.channels) return;
  float* const out = opaque(tile.out + channel);
  Vector<float, kWidth> sum = {};
  unsigned pixel = shared.terms[begin].key >> kScatterRowBits;
#pragma unroll 4
  for (int i = begin; i < end; ++i) {
    const Term term = shared.terms[i];
    const auto dy = shared.cotangent[term.key % kScatterTileRows][threadIdx.x % kSlabLanes];
    const bool starts_run = term.key >> kScatterRowBits != pixel;
    atomic_add_vector(out + tile.offset(pixel), sum, starts_run);
    if (starts_run) sum = {};
    multiply_add(sum, term.weight, dy);
    pixel = term.key >> kScatterRowBits;
  }
  atomic_add_vector(out + tile.offset(pixel), sum);
}

}  // namespace binning

// All kScatterThreads threads of a block call this once. sample(row, index) gives BilinearTerms.
template <typename T, typename Sample>
__device__ __forceinline__ void binned_scatter(const ScatterTile<T>& tile, const Sample& sample) {
  using namespace binning;
  __shared__ Shared shared;
  const int lane = threadIdx.x % kSlabLanes;
  for (int64_t first = 0; first < tile.samples_per_row; first += kRoundSamples) {
    const int total = sort_round(tile, sample, first, shared);
    for (int slab = 0; slab < tile.channels; slab += kSlabChannels) {
      const int channel = slab + lane * kWidth;
      // A lone slab of the cotangent stays in shared memory from round to round.
      if (first == 0 || tile.channels > kSlabChannels) {
#pragma unroll
        for (int i = 0; i < kScatterTileRows / kGroups; ++i) {
          const int row = i * kGroups + threadIdx.x / kSlabLanes;
          shared.cotangent[row][lane] =
              load_vector<kWidth>(tile.cotangent + tile.offset(row) + channel,
                                  row < tile.rows && channel < tile.channels);
        }
      }
      __syncthreads();
      add_runs(tile, shared, total, channel);
      __syncthreads();
    }
  }
}

// The same for any tile, with an atomic for each term and channel.
template <typename T, typename Sample>
__device__ __forceinline__ void plain_scatter(const ScatterTile<T>& tile, const Sample& sample) {
  for (int64_t i = threadIdx.x; i < int64_t{tile.rows} * tile.channels; i += kScatterThreads) {
    const int row = i / tile.channels, channel = i % tile.channels;
    const auto dy = widen(tile.cotangent[tile.offset(row) + channel]);
    for (int64_t index = 0; index < tile.samples_per_row; ++index) {
      const auto terms = sample(row, index);
#pragma unroll
      for (int k = 0; k < kCellCorners; ++k) {
        if (terms.pixels.at[k] == kAbsentPixel) continue;
        atomicAdd(tile.out + tile.offset(terms.pixels.at[k]) + channel, terms.weights.at[k] * dy);
      }
    }
  }
}

template <bool kIsBinned, typename T, typename Sample>
__device__ __forceinline__ void scatter_tile(const ScatterTile<T>& tile, const Sample& sample) {
  if constexpr (kIsBinned) {
    binned_scatter(tile, sample);
  } else {
    plain_scatter(tile, sample);
  }
}

// Calls body(element, is_binned), where the second is a bool constant.
template <typename Body>
void dispatch_scatter(DType dtype, bool is_binned, Body&& body) {
  dispatch_float(dtype, [&](auto element) {
    if constexpr (sizeof(element) < sizeof(double)) {
      if (is_binned) return body(element, std::true_type{});
    }
    body(element, std::false_type{});
  });
}

}  // namespace jaxops
