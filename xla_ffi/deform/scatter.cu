// d_x: parallel over items, tiles of output pixels, chunks of channels and rounds of taps.
//
// One atomic for each corner of each tap would be the cost of the whole backward pass. So a block
// sorts its tile's taps by cell, and each team takes an equal stretch of the sorted list. It sums
// in registers while the cell stays the same, keeps the shared column when the next cell is the
// right-hand neighbour, and adds to memory only what it leaves behind. Cells are sorted by row and
// column modulo kBinSide: any offset has a bin, and cells that share one cost time, not accuracy.
#include <cub/block/block_scan.cuh>

#include "deform/record.cuh"
#include "deform/tiling.cuh"
#include "deform/variant.cuh"

namespace jaxops::deform {
namespace {

constexpr int kThreads = 512;
constexpr int kTilePixelsLog2 = 8;
constexpr int kTilePixels = 1 << kTilePixelsLog2;
constexpr int kBinSide = 32;
constexpr int kBins = kBinSide * kBinSide;
constexpr uint16_t kNoBin = 0xffff;
constexpr int kSharedBudget = 100 << 10;  // two blocks to a multiprocessor
constexpr int kStaticShared = 8 << 10;    // a bound on the bins and the scan's storage

// The sums that a team has not yet added to the corners of its current cell.
template <typename V>
class OpenCell {
 public:
  using Real = typename V::Real;
  using Record = CellRecord<V>;

  __device__ OpenCell(const Plane<V, Real>& d_x, bool has_channels)
      : d_x_(d_x), writable_(has_channels ? 15 : 0) {}

  __device__ void add(const Record& record, const Channels<V>& values) {
    if (record.word != word_) move_to(record.word);
    const Corners<Real> weights = record.weights();
#pragma unroll
    for (int k = 0; k < kCorners; ++k) {
      add_product(sums_[k], V::kDisplaced ? weights.at[k] : record.scale, values);
    }
  }

  __device__ void close() { move_to(0); }

 private:
  static constexpr int kCorners = V::kDisplaced ? 4 : 1;

  __device__ void move_to(typename V::Index word) {
    const auto index = word_ >> Record::kFlagBits;
    // Indices also follow each other across the end of a row, but there the flags disagree.
    const bool neighbour =
        V::kDisplaced && word >> Record::kFlagBits == index + 1 && (word & 5) == (word_ >> 1 & 5);
    const unsigned leaving = word_ & writable_ & (neighbour ? 5 : 15);
#pragma unroll
    for (int k = 0; k < kCorners; ++k) {
      atomic_add_pack(d_x_.corner(index, k), sums_[k], leaving & (1 << k));
    }
#pragma unroll
    for (int k = 0; k < kCorners; ++k) {
      sums_[k] = k % 2 == 0 && neighbour ? sums_[(k + 1) % kCorners] : Channels<V>{};
    }
    word_ = word;
  }

  const Plane<V, Real> d_x_;
  const unsigned writable_;
  typename V::Index word_ = 0;
  Channels<V> sums_[kCorners] = {};
};

template <typename V>
constexpr int kBytesPerTap = sizeof(TapRecord<V>) + 2 * sizeof(uint16_t);

template <typename V>
__global__ void __launch_bounds__(kThreads, sizeof(typename V::Real) == 4 ? 2 : 1)
    scatter_kernel(const __grid_constant__ Problem p, const __grid_constant__ Gradients g,
                   const Tiling tiling, const int taps_per_pass) {
  using T = typename V::T;
  using Real = typename V::Real;
  constexpr int kInFlight = V::kScoped ? 1 : V::kFixed ? 2 : 3;
  using Scan = cub::BlockScan<int, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Pack<int, kBins / kThreads> thread_bins[kThreads];
  __shared__ typename Scan::TempStorage scan_storage;
  static_assert(sizeof(thread_bins) + sizeof(scan_storage) <= kStaticShared);
  int* const bins = reinterpret_cast<int*>(thread_bins);

  const int64_t item = grid_item();
  if (item >= p.items) return;
  const Place<V> place(p, tiling, item);
  const int first_tap = place.pass * taps_per_pass;
  // An entry is a tap of this pass, above a pixel of the tile.
  const int entries = min(taps_per_pass, p.taps - first_tap) * kTilePixels;
  TapRecord<V>* const records = dynamic_shared<TapRecord<V>>();
  uint16_t* const bin_of = reinterpret_cast<uint16_t*>(records + entries);
  uint16_t* const sorted = bin_of + entries;
  const int col_mask = (1 << tiling.width_log2) - 1;

  thread_bins[threadIdx.x] = {};
  __syncthreads();
  {
    const TapLocator taps(p, item, place.channel);
    const int pixel = threadIdx.x % kTilePixels;
    const int row = place.top + (pixel >> tiling.width_log2), col = place.left + (pixel & col_mask);
    const bool covered = place.covers(p, row, col);
#pragma unroll 1
    for (int entry = threadIdx.x; entry < entries; entry += kThreads) {
      Tap<Real> tap{};
      if (covered) tap = locate<V>(taps, row, col, first_tap + entry / kTilePixels);
      const int bin = (tap.image.row & (kBinSide - 1)) * kBinSide + (tap.image.col & (kBinSide - 1));
      bin_of[entry] = tap.image.inside ? bin : kNoBin;
      if (!tap.image.inside) continue;
      records[entry] = TapRecord<V>::of(p, tap, tap.mask);
      atomicAdd(bins + bin, 1);
    }
  }
  __syncthreads();
  int total;
  auto counts = thread_bins[threadIdx.x];
  Scan(scan_storage).ExclusiveSum(counts.at, counts.at, total);
  thread_bins[threadIdx.x] = counts;
  __syncthreads();
  for (int entry = threadIdx.x; entry < entries; entry += kThreads) {
    if (bin_of[entry] != kNoBin) sorted[atomicAdd(bins + bin_of[entry], 1)] = entry;
  }
  __syncthreads();

  const Weights<V> weights(p, item, place.channel);
  const Output<V, const T> d_out(p, g.d_out.item<const T>(item), place.channel);
  const typename V::Index corner = place.pixel(p, place.top, place.left);
  OpenCell<V> cell({g.d_x.own_item<Real>(item), p.cols.size, p.channels, place.channel},
                   place.has_channels);
  const int teams_log2 = ceil_log2(kThreads) - tiling.lanes_log2;
  const int end = (place.team + 1) * total >> teams_log2;
  for (int next = place.team * total >> teams_log2; next < end; next += kInFlight) {
    CellRecord<V> image[kInFlight];
    Channels<V> values[kInFlight];
#pragma unroll
    for (int k = 0; k < kInFlight; ++k) {
      const unsigned entry = sorted[k == 0 ? next : min(next + k, end - 1)];
      const int pixel = entry % kTilePixels, tap = first_tap + entry / kTilePixels;
      const TapRecord<V> record = records[entry];
      image[k] = record.image();
      if (k > 0 && next + k >= end) image[k].scale = 0;
      const typename V::Index down = pixel >> tiling.width_log2;
      values[k] =
          load_pack<V::kWidth>(d_out.at(corner + down * p.cols.out_size + (pixel & col_mask), tap));
      if constexpr (V::kFixed) values[k] = values[k] * weights.fixed(tap);
      if constexpr (V::kScoped) values[k] = values[k] * weights.scoped(record);
    }
#pragma unroll
    for (int k = 0; k < kInFlight; ++k) cell.add(image[k], values[k]);
  }
  cell.close();
}

}  // namespace

void scatter_gradient(const Device& device, const Problem& p, const Gradients& g) {
  dispatch_variant<4>(p, {p.kernel, g.d_out, g.d_x}, [&](auto variant) {
    using V = decltype(variant);
    const int budget =
        std::min(kSharedBudget, device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin));
    const int fitting = (budget - kStaticShared) / (kTilePixels * kBytesPerTap<V>);
    Tiling tiling = Tiling::of_channels<V>(p, 0, false);
    tiling.passes = Divisor(ceil_div(p.taps, std::min(fitting, kTapsPerRound)));
    const int taps_per_pass = ceil_div(p.taps, tiling.passes.value());
    // A square tile, unless the output is too low or too narrow for one.
    const int height_log2 = std::min(kTilePixelsLog2 / 2, ceil_log2(Tiling::rows_covered(p)));
    const int width_log2 = std::min(kTilePixelsLog2 - height_log2, ceil_log2(p.cols.out_size));
    tiling.set_tile(p, width_log2, kTilePixels >> width_log2);
    launch(device, scatter_kernel<V>, item_grid(tiling.blocks(), p.items), kThreads,
           taps_per_pass * kTilePixels * kBytesPerTap<V>, p, g, tiling, taps_per_pass);
  });
}

}  // namespace jaxops::deform
