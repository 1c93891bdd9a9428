// The gradients of a deformable kernel's scope and of its kernel offsets, on CUDA. With t[c] =
// dy[o, c] * sample[o, k, c], and b_j the bilinear weight of corner j of the tap's cell in the
// scope,
//   d_kernel[corner j, c] += b_j * t[c],
//   d_kernel_offsets[o, k] = sum over j of (grad b_j) * sum over c of t[c] kernel[corner j, c].
//
// It is parallel as backward_input.cu is, but the taps are sorted by their cell in the scope. A
// tile has hundreds for each cell, so a lane group keeps both the cell's weights and its
// accumulators in registers for most of its range. All blocks add to the same few addresses, so
// they spread their atomics over several copies of d_kernel, which a last kernel sums.
#include "core/parallel/partials.h"
#include "deform/conv/backward_scope.cuh"
#include "deform/conv/sorted_taps.cuh"
#include "deform/conv/tap_gradient.cuh"
#include "deform/conv/variant.cuh"

namespace jaxops::deform {
namespace {

constexpr int kThreads = 256;

// A small tile, so that L1 holds all of x that its taps read.
template <typename V>
using Sorted = SortedTile<V, kThreads, 7>;

struct Copies {
  void* data;  // (kernel_items, count, SH, SW, C), or null if d_kernel is not needed
  int count;
  int64_t size, items_per_kernel;
};

// Whether the cotangent is non-zero anywhere in a chunk. Only invalid taps need to know.
template <typename T>
__device__ __noinline__ bool any_nonzero_channel(const T* cotangent, int channels) {
  for (int c = 0; c < channels; ++c) {
    if (widen(cotangent[c]) != 0) return true;
  }
  return false;
}

// The epilogue. A thread turns the dot products of its own pixel's taps, which the main loop left
// in their records, into the gradients of their kernel offsets.
template <typename V>
__device__ __forceinline__ void store_kernel_offset_gradients(
    const ConvParams& p, const Tiling& tiling, const ThreadCoords<V>& thread,
    const TapLocator& locator, const Sorted<V>& taps, const Output<V, const typename V::T>& d_out,
    const PerTapResult& d_kernel_offsets, int64_t item) {
  using Real = typename V::Real;
  const auto pixel = taps.pixel(threadIdx.x);
  for (unsigned entry = threadIdx.x; entry < taps.entries; entry += kThreads) {
    const TapRecord<V> record = taps.records[entry];
    const Real* const sums = reinterpret_cast<const Real*>(&record);
    Tap<Real> tap{};
    tap.scope = record.scope().cell();
    tap.is_invalid = record.scope().is_invalid();
    bool has_cotangent = true;
    if (tap.is_invalid) {
      const int first = thread.channel - (thread.has_channels ? thread.lane * V::kWidth : 0);
      has_cotangent =
          any_nonzero_channel(d_out.at(pixel) + (first - thread.channel),
                              min(V::kWidth << tiling.lanes_log2, p.run - first % p.run));
    }
    const Interpolated<Real> d =
        scope_gradient(tap, {{sums[0], sums[1], sums[2], sums[3]}}, has_cotangent);
    d_kernel_offsets.put<V, 2>(item, locator.scope_index(pixel, taps.tap(entry)),
                               {d.row_slope, d.col_slope});
  }
}

template <typename V>
__global__ void __launch_bounds__(kThreads, sizeof(typename V::Real) == 4 ? 3 : 1)
    scope_kernel(const __grid_constant__ ConvParams p, const Tiling tiling, const int taps_per_pass,
                 const __grid_constant__ Batched cotangent, const Copies copies,
                 const PerTapResult d_kernel_offsets) {
  using T = typename V::T;
  using Real = typename V::Real;
  constexpr int kInFlight = V::kDisplaced ? 1 : 2;
  const int64_t item = grid_item();
  if (item >= p.items) return;
  const ThreadCoords<V> thread(p, tiling, item);
  const TapLocator locator(p, item, thread.channel);

  // The prologue: locate the tile's taps, and sort them by their cell in the scope.
  const Sorted<V> taps(p, tiling, thread, locator, taps_per_pass, &Tap<Real>::scope);
  const Plane<V, const T> x(p.x.item<const T>(item), p.cols.size, p.channels, thread.channel);
  const Weights<V> weights(p, item, thread.channel);
  const Output<V, const T> d_out(p, cotangent.item<const T>(item), thread.channel);
  const int64_t copy =
      item / copies.items_per_kernel * copies.count + (blockIdx.x + blockIdx.y) % copies.count;
  CellAccumulator<V, true> cell({static_cast<Real*>(copies.data) + copy * copies.size, p.cols.scope,
                                 p.channels, thread.channel},
                                thread.has_channels && copies.data);
  CornerValues<V> scope{};
  // An entry's dot products take the place of its record of the image.
  const auto dots = [&](unsigned entry) { return reinterpret_cast<Real*>(taps.records + entry); };
  static_assert(sizeof(CellRecord<V>) >= sizeof(Corners<Real>));

  // The main loop, over this lane group's range of the sorted taps. Every group takes the same
  // number of steps, since all lanes must take part in the shuffles.
  const int steps = ceil_div(taps.total, kThreads >> tiling.lanes_log2);
  const int begin = thread.lane_group * steps, end = min(begin + steps, taps.total);
  for (int step = 0; step < steps; step += kInFlight) {
    unsigned entry[kInFlight];
    TapRecord<V> record[kInFlight] = {};
    CornerValues<V, V::kDisplaced> patch[kInFlight];
    ChannelVector<V> cotangents[kInFlight];
#pragma unroll
    for (int k = 0; k < kInFlight; ++k) {
      const bool exists = begin + step + k < end;
      entry[k] = exists ? taps.entry(begin + step + k) : 0;
      if (exists) record[k] = taps.records[entry[k]];
      patch[k].load(x, record[k].image());
      cotangents[k] =
          load_vector<V::kWidth>(d_out.at(taps.pixel(entry[k])), exists && thread.has_channels);
    }
    __syncwarp();
#pragma unroll
    for (int k = 0; k < kInFlight; ++k) {
      if (!cell.is(record[k].scope())) {
        cell.move_to(record[k].scope());
        scope = weights.patch(record[k]);
      }
      const ChannelVector<V> term = cotangents[k] * patch[k].blend(record[k].image());
      cell.add(record[k].scope(), term);
      const Real sum = sum_four_over_group(scope.dots(term), thread.lane, tiling.lanes_log2);
      if (thread.lane < 4 && begin + step + k < end) dots(entry[k])[thread.lane] = sum;
    }
  }
  cell.close();
  __syncthreads();

  if (taps.own_pixel_covered)
    store_kernel_offset_gradients(p, tiling, thread, locator, taps, d_out, d_kernel_offsets, item);
}

}  // namespace

void scope_gradients(const Device& device, const ConvParams& p, const ConvGradients& g,
                     Call& call) {
  const int64_t kernels = g.kernel_items;
  const int width = byte_width(accumulator(p.x.dtype));
  Copies copies{nullptr, static_cast<int>(g.sums_per_kernel()), p.kernel_size(),
                g.d_kernel.sharing(p.items)};
  if (g.d_kernel) {
    const int64_t bytes = kernels * copies.count * copies.size * width;
    copies.data = call.scratch<char>("kernel_sums", bytes);
    device.zero(copies.data, bytes);
  }
  const Batched scratch{static_cast<char*>(copies.data)};
  dispatch_variant<4>(p, {p.x, p.kernel, g.d_out, g.d_kernel_offsets, scratch}, [&](auto variant) {
    using V = decltype(variant);
    using Real = typename V::Real;
    if constexpr (V::kScoped) {
      const Tiling tiling = Tiling::of_channels<V>(p, kMinSummingLanesLog2, BlockChunks::kOne);
      Sorted<V>::launch(device, scope_kernel<V>, p, tiling, g.d_out, copies,
                        PerTapResult(device, p, tiling, g.d_kernel_offsets, p.scope_groups));
      const Partials<Sum<Real>> partials{static_cast<Sum<Real>*>(copies.data), kernels,
                                         copies.count, copies.size};
      if (g.d_kernel) add_parts(device, partials, g.d_kernel.item<Real>(0));
    }
  });
}

}  // namespace jaxops::deform
