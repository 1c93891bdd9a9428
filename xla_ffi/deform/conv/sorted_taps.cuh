// A scatter-add with few atomics: a block sorts its tile's taps by the cell that they add to.
//
// Each lane group then takes an equal range of the sorted list. It sums in registers while the cell
// stays the same, keeps the shared column of corners when the next cell is the right-hand
// neighbour, and adds to global memory only what it leaves behind.
//
// The sort is a counting sort on the cell's row and column modulo kBinSide. So any offset has a
// bin, and cells that share a bin cost time but not accuracy.
#pragma once

#include "core/cuda/block_bins.cuh"
#include "deform/conv/tap_record.cuh"
#include "deform/conv/tiling.cuh"

namespace jaxops::deform {

// The taps of one pass over a tile of 2^pixels_log2 pixels. An *entry* names a tap of a pixel: (tap
// within the pass) * kPixels + (pixel within the tile).
template <typename V, int threads, int pixels_log2>
class SortedTaps {
 public:
  using Real = typename V::Real;
  static constexpr int kPixels = 1 << pixels_log2;

  static constexpr int kStaticShared = 8 << 10;  // a bound on the bins and the scan's storage

  static constexpr int bytes(int taps) {
    return taps * kPixels * (sizeof(TapRecord<V>) + 2 * sizeof(uint16_t));
  }

  // The whole block records its taps in `memory`, and sorts those that read anything by `key`.
  // with_locator(body) calls body(locate), where locate(tap) gives a Tap of the thread's own pixel.
  template <typename WithLocator>
  __device__ SortedTaps(const ConvParams& p, void* memory, int first_tap, int taps, bool covered,
                        Cell<Real> Tap<Real>::* key, const WithLocator& with_locator)
      : first_tap(first_tap),
        entries(taps * kPixels),
        records(static_cast<TapRecord<V>*>(memory)),
        own_pixel_covered(covered),
        sorted_(reinterpret_cast<uint16_t*>(records + entries)) {
    __shared__ BlockBins<threads, kBinSide * kBinSide> bins;
    static_assert(sizeof(bins) <= kStaticShared && threads % kPixels == 0);
    uint16_t* const bin_of = sorted_ + entries;

    // Locate and record each entry, and count the entries of each bin.
    bins.clear();
    with_locator([&](auto locate) {
#pragma unroll 1
      for (unsigned entry = threadIdx.x; own_pixel_covered && entry < entries; entry += threads) {
        const Tap<Real> found = for_backward(locate(tap(entry)));
        const Cell<Real> cell = found.*key;
        const int bin = (cell.row & (kBinSide - 1)) * kBinSide + (cell.col & (kBinSide - 1));
        records[entry] = TapRecord<V>::of(p, found);
        bin_of[entry] = cell.inside ? bin : kNoBin;
        if (cell.inside) bins.count(bin);
      }
    });
    total = bins.finish_counting();

    // Put each entry into its bin. The order within a bin affects only the rounding of sums.
    for (unsigned entry = threadIdx.x; own_pixel_covered && entry < entries; entry += threads) {
      if (bin_of[entry] != kNoBin) sorted_[bins.take_place(bin_of[entry])] = entry;
    }
    __syncthreads();
  }

  __device__ unsigned entry(int rank) const { return sorted_[rank]; }
  __device__ int tap(unsigned entry) const { return first_tap + entry / kPixels; }

  const int first_tap, entries;
  TapRecord<V>* const records;   // by entry
  const bool own_pixel_covered;  // the pixel of the entries threadIdx.x + n * threads
  int total;                     // of the sorted entries

 private:
  static constexpr int kBinSide = 32;  // twice a tile's side, so that usual offsets do not collide
  static constexpr uint16_t kNoBin = 0xffff;

  uint16_t* const sorted_;
};

// The same for a rectangle of pixels, as a Tiling assigns them.
template <typename V, int threads, int pixels_log2>
class SortedTile : public SortedTaps<V, threads, pixels_log2> {
  using Base = SortedTaps<V, threads, pixels_log2>;
  using Real = typename V::Real;

 public:
  using Base::kPixels;

  // Chooses the tile and the passes, and launches kernel(p, tiling, taps_per_pass, arguments...).
  template <typename Kernel, typename... Arguments>
  static void launch(const Device& device, Kernel kernel, const ConvParams& p, Tiling tiling,
                     const Arguments&... arguments) {
    const int budget = std::min(kSharedBudget, max_shared_bytes_per_block());
    const int fitting = (budget - Base::kStaticShared) / Base::bytes(1);
    tiling.passes = FastDivmod(ceil_div(p.taps, std::min(fitting, kTapsPerRound)));
    const int taps_per_pass = ceil_div(p.taps, tiling.passes.value());
    // A square tile, unless the output is too low or too narrow for one.
    const int height_log2 = std::min(pixels_log2 / 2, ceil_log2(Tiling::rows_covered(p)));
    const int width_log2 = std::min(pixels_log2 - height_log2, ceil_log2(p.cols.out_size));
    tiling.set_tile(p, width_log2, kPixels >> width_log2);
    jaxops::launch(device, kernel, item_grid(tiling.blocks(), p.items), threads,
                   Base::bytes(taps_per_pass), p, tiling, taps_per_pass, arguments...);
  }

  __device__ SortedTile(const ConvParams& p, const Tiling& tiling, const ThreadCoords<V>& thread,
                        const TapLocator& taps, int taps_per_pass, Cell<Real> Tap<Real>::* key)
      : SortedTile(p, tiling, thread, taps, taps_per_pass, key,
                   thread.top + down(threadIdx.x, tiling.width_log2),
                   thread.left + across(threadIdx.x, tiling.width_log2)) {}

  // The entry's row and column within the tile.
  __device__ static int down(unsigned entry, int width_log2) {
    return entry % kPixels >> width_log2;
  }
  __device__ static int across(unsigned entry, int width_log2) {
    return entry & ((1 << width_log2) - 1);
  }

  // The entry's place among the call's pixels.
  __device__ typename V::Index pixel(unsigned entry) const {
    return corner_ + typename V::Index(down(entry, width_log2_)) * out_width_ +
           across(entry, width_log2_);
  }

 private:
  static constexpr int kSharedBudget = 100 << 10;  // two blocks to a multiprocessor

  __device__ SortedTile(const ConvParams& p, const Tiling& tiling, const ThreadCoords<V>& thread,
                        const TapLocator& taps, int taps_per_pass, Cell<Real> Tap<Real>::* key,
                        int row, int col)
      : Base(p, dynamic_shared<char>(), thread.pass * taps_per_pass,
             min(taps_per_pass, p.taps - thread.pass * taps_per_pass), thread.covers(p, row, col),
             key,
             [&](auto body) {
               with_locator<V>(p, taps, [&](auto locate) {
                 body([&](int tap) { return locate(row, col, tap); });
               });
             }),
        width_log2_(tiling.width_log2),
        out_width_(p.cols.out_size),
        corner_(thread.pixel(p, thread.top, thread.left)) {}

  const int width_log2_, out_width_;
  const typename V::Index corner_;
};

// A lane group's accumulators for the corners of its current cell, which are not yet added to
// global memory.
template <typename V, bool bilinear>
class CellAccumulator {
 public:
  using Real = typename V::Real;
  using Record = CellRecord<V>;

  __device__ CellAccumulator(const Plane<V, Real>& target, bool writes)
      : target_(target), writable_(writes ? 15 : 0) {}

  __device__ bool is(const Record& record) const { return record.word == word_; }

  // Flushes the corners that the next cell does not share, with atomics, and makes that cell
  // current. In the corner masks, 5 is the left column and 15 is all four.
  __device__ void move_to(const Record& record) {
    const auto index = word_ >> Record::kFlagBits;
    // Indices also follow each other across the end of a row, but there the flags disagree.
    const bool neighbour =
        bilinear && record.index() == index + 1 && (record.word & 5) == (word_ >> 1 & 5);
    const unsigned leaving = word_ & writable_ & (neighbour ? 5 : 15);
#pragma unroll
    for (int k = 0; k < kCorners; ++k) {
      atomic_add_vector(target_.corner(index, k), sums_[k], leaving & (1 << k));
    }
#pragma unroll
    for (int k = 0; k < kCorners; ++k) {
      sums_[k] = k % 2 == 0 && neighbour ? sums_[(k + 1) % kCorners] : ChannelVector<V>{};
    }
    word_ = record.word;
  }

  __device__ void add(const Record& record, const ChannelVector<V>& values) {
    const Corners<Real> weights = record.weights();
#pragma unroll
    for (int k = 0; k < kCorners; ++k) {
      multiply_add(sums_[k], bilinear ? weights.at[k] : record.scale, values);
    }
  }

  __device__ void close() { move_to({}); }

 private:
  static constexpr int kCorners = bilinear ? 4 : 1;

  const Plane<V, Real> target_;
  const unsigned writable_;
  typename V::Index word_ = 0;
  ChannelVector<V> sums_[kCorners] = {};
};

}  // namespace jaxops::deform
