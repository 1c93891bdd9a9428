// The gradients of the offsets, the mask and a fixed kernel on CUDA. params.h has the formulas. The
// kernel is parallel as forward.cu is.
//
// Each round of taps has three phases. The lanes of a group locate the taps. Then they take the
// corners' dot products with the cotangent, each over its own channels, and sum these by shuffles.
// Lastly, the lane that located a tap turns its four dot products into its gradients.
//
// Each thread also sums kTapsPerRound taps of d_kernel in registers while it walks its tile, so a
// larger window takes several passes.
#include "deform/conv/backward_scope.cuh"
#include "deform/conv/tap_gradient.cuh"
#include "deform/conv/variant.cuh"

namespace jaxops::deform {
namespace {

// The variant for depthwise convolution needs the most registers, and so has the fewest warps to
// hide a miss in L1. Its tiles are twice as wide, which makes for fewer misses.
template <typename V>
constexpr int kWider = V::kFixed && V::kWidth > 1;
template <typename V>
constexpr int kThreads = 128 << kWider<V>;
constexpr int kSummingTileHeight = 64;  // tall, so that few blocks add to d_kernel

// A tap in shared memory: its record from phase 1, and its dot products from phase 2.
template <typename V>
struct Slot {
  TapRecord<V> record;
  Corners<typename V::Real> dots;
};

// The epilogue: sums the block's accumulators for `count` taps, and adds them to d_kernel.
template <typename V>
__device__ void add_kernel_sums(const ConvParams& p, const Tiling& tiling,
                                const ThreadCoords<V>& thread,
                                const ChannelVector<V> (&sums)[kTapsPerRound], int count,
                                typename V::Real* d_kernel) {
  // Threads this far apart hold the same channels.
  const int period_log2 = tiling.lanes_log2 + tiling.chunks_log2, period = 1 << period_log2;
  __shared__ ChannelVector<V> partial[kThreads<V>];
#pragma unroll
  for (int k = 0; k < kTapsPerRound; ++k) {
    __syncthreads();
    partial[threadIdx.x] = sums[k];
    __syncthreads();
    if (threadIdx.x >= period || !thread.has_channels || k >= count) continue;
    ChannelVector<V> total{};
#pragma unroll 4
    for (int other = threadIdx.x; other < kThreads<V>; other += period) {
      multiply_add(total, 1, partial[other]);
    }
    atomic_add_vector(d_kernel + int64_t{k} * p.channels + thread.channel, total);
  }
}

// Phase 1. The lanes of a group locate `count` taps, from `first` on, and leave their records in
// `slots`. A lane takes every `lanes`-th slot, which all belong to the pixel (row, col).
template <typename V>
__device__ __forceinline__ void record_taps(const ConvParams& p, const ThreadCoords<V>& thread,
                                            const TapLocator& taps, int lanes, int row, int col,
                                            int first, int count, Slot<V>* slots) {
  with_locator<V>(p, taps, [&](auto locate) {
#pragma unroll 1
    for (unsigned s = thread.lane; s < kGroupPixels * count; s += lanes) {
      const Tap<typename V::Real> tap =
          locate(thread.clamped_row(p, row), thread.clamped_col(p, col), first + s / kGroupPixels);
      slots[s].record = TapRecord<V>::of(p, for_backward(tap));
    }
  });
  __syncwarp();
}

// Calls body(k, the accumulator of tap k) for k < count.
template <typename V, typename Body>
__device__ __forceinline__ void for_each_tap(int count,
                                             ChannelVector<V> (&kernel_sums)[kTapsPerRound],
                                             const Body& body) {
  if constexpr (V::kFixed) {
    // Only constant indices keep the accumulators in registers, but a loop that was fully unrolled
    // would not fit the instruction cache. So the accumulators rotate through the first three
    // places.
    constexpr int kUnrolled = 3;
    static_assert(kTapsPerRound == 3 * kUnrolled);
#pragma unroll 1
    for (int k = 0; k < kTapsPerRound; k += kUnrolled) {
#pragma unroll
      for (int i = 0; i < kUnrolled; ++i) {
        ChannelVector<V> sum = kernel_sums[i];
        if (k + i < count) body(k + i, sum);
        kernel_sums[i] = kernel_sums[i + kUnrolled];
        kernel_sums[i + kUnrolled] = kernel_sums[i + 2 * kUnrolled];
        kernel_sums[i + 2 * kUnrolled] = sum;
      }
    }
  } else {
#pragma unroll 1
    for (int k = 0; k < count; ++k) body(k, kernel_sums[0]);
  }
}

// Phase 3. A lane turns the dot products of the slots that it filled into the gradients of the mask
// and offsets of its pixel, (row, col), if that is `covered`. Bit k of `has_cotangent` says whether
// tap k has a non-zero cotangent.
template <typename V>
__device__ __forceinline__ void store_tap_gradients(
    const ConvParams& p, const ThreadCoords<V>& thread, const TapLocator& taps, int lanes, int row,
    int col, bool covered, int first, int count, const Slot<V>* slots, unsigned has_cotangent,
    const PerTapResult& d_offsets, const PerTapResult& d_mask, int64_t item) {
  using Real = typename V::Real;
  // All lanes make every iteration, or nvcc would check before each shuffle of the kernel that they
  // have converged.
#pragma unroll 1
  for (unsigned base = 0; base < kGroupPixels * count; base += lanes) {
    const bool stores = covered && base + thread.lane < kGroupPixels * count;
    const unsigned s = stores ? base + thread.lane : thread.lane;
    const int k = s / kGroupPixels;
    const CellRecord<V> image = slots[s].record.image();
    const Tap<Real> tap{image.cell(), {}, image.scale, image.is_invalid()};
    const Corners<Real> dots = slots[s].dots;  // as one vector, which has fewer bank conflicts
    const Interpolated<Real> d = image_gradient(tap, dots, has_cotangent >> k & 1);
    const int64_t index = taps.offset_index(thread.pixel(p, row, col), first + k);
    d_mask.put<V, 1>(item, index, {d.value}, stores);
    if (V::kDisplaced) d_offsets.put<V, 2>(item, index, {d.row_slope, d.col_slope}, stores);
  }
}

template <typename V>
__global__ void __launch_bounds__(kThreads<V>, V::kFixed || V::kScoped ? 4 >> kWider<V> : 6)
    offset_gradient_kernel(const __grid_constant__ ConvParams p,
                           const __grid_constant__ ConvGradients g, const Tiling tiling,
                           const PerTapResult d_offsets, const PerTapResult d_mask) {
  using T = typename V::T;
  using Real = typename V::Real;
  const int64_t item = grid_item();
  if (item >= p.items) return;
  const ThreadCoords<V> thread(p, tiling, item);
  const TapLocator taps(p, item, thread.channel);
  const Plane<V, const T> x(p.x.item<const T>(item), p.cols.size, p.channels, thread.channel);
  const Weights<V> weights(p, item, thread.channel);
  const Output<V, const T> d_out(p, g.d_out.item<const T>(item), thread.channel);
  const Output<V, T> columns(p, g.clean_columns.contiguous_item<T>(item), thread.channel);
  Slot<V>* const slots = dynamic_shared<Slot<V>>() + thread.lane_group * kGroupRecords;
  const int lanes = 1 << tiling.lanes_log2;
  const int first_tap = V::kFixed ? thread.pass * kTapsPerRound : 0;
  const int end_tap = V::kFixed ? min(first_tap + kTapsPerRound, p.taps) : p.taps;
  ChannelVector<V> kernel_sums[kTapsPerRound] = {};

  walk_tile(p, tiling, thread, [&](int row, int col) {
    // Load the pixels' cotangents. `own` is the pixel whose taps this lane locates and finishes.
    const int own = thread.lane % kGroupPixels;
    const bool own_covered = thread.covers(p, row + own, col);
    bool active[kGroupPixels];
    ChannelVector<V> cotangents[kGroupPixels];
#pragma unroll
    for (int b = 0; b < kGroupPixels; ++b) {
      active[b] = thread.has_channels && thread.covers(p, row + b, col);
      if constexpr (!V::kIm2col) {
        cotangents[b] = load_vector<V::kWidth>(d_out.at(thread.pixel(p, row + b, col)), active[b]);
      }
    }

    // Prefetch for later steps.
    prefetch_pixels(p, x, row + own, col);
    if constexpr (kWider<V>) {  // the next step's cotangent, and every third of its offsets
      const auto next = thread.pixel(p, thread.clamped_row(p, row + own + tiling.step(kThreads<V>)),
                                     thread.clamped_col(p, col));
      if (V::kDisplaced) prefetch(taps.offset_address(next, min(thread.lane / 2 * 3, p.taps - 1)));
      prefetch(d_out.at(next));
    }

    for (int first = first_tap; first < end_tap; first += kTapsPerRound) {
      const int count = min(kTapsPerRound, end_tap - first);
      record_taps(p, thread, taps, lanes, row + own, col, first, count, slots);

      unsigned has_cotangent =
          0;  // bit k: tap k of this thread's own pixel has a non-zero cotangent
      const auto note_cotangent = [&](int b, unsigned bits) {
        const unsigned votes = __ballot_sync(kFullWarpMask, any_nonzero(cotangents[b]));
        const unsigned group_votes =
            votes >> (threadIdx.x % kWarpSize - thread.lane) & ((1 << lanes) - 1);
        if (group_votes && b == own) has_cotangent |= bits;
      };
#pragma unroll
      for (int b = 0; b < kGroupPixels && !V::kIm2col; ++b) note_cotangent(b, ~0u);

      // Phase 2, for tap k of both pixels.
      const auto gather_tap = [&](int k, ChannelVector<V>& kernel_sum) {
        TapRecord<V> record[kGroupPixels];
        CornerValues<V, V::kDisplaced> patch[kGroupPixels];
#pragma unroll
        for (int b = 0; b < kGroupPixels; ++b) {
          record[b] = slots[k * kGroupPixels + b].record;
          patch[b].load(x, record[b].image());
          if constexpr (V::kIm2col) {
            cotangents[b] = load_vector<V::kWidth>(
                d_out.at(thread.pixel(p, row + b, col), first + k), active[b]);
          }
        }
        ChannelVector<V> weight;
        if constexpr (V::kFixed) weight = weights.fixed(first + k);
        Corners<Real> dots[kGroupPixels];
#pragma unroll
        for (int b = 0; b < kGroupPixels; ++b) {
          const ChannelVector<V> sample = patch[b].blend(record[b].image());
          if constexpr (V::kIm2col) {
            note_cotangent(b, 1u << k);
            if (g.clean_columns && active[b]) {
              store_vector(columns.at(thread.pixel(p, row + b, col), first + k), sample);
            }
          }
          if constexpr (V::kFixed) multiply_add(kernel_sum, cotangents[b], sample);
          if constexpr (V::kScoped) weight = weights.scoped(record[b]);
          dots[b] = patch[b].dots(V::kFixed || V::kScoped ? cotangents[b] * weight : cotangents[b]);
        }
#pragma unroll
        for (int b = 0; b < kGroupPixels; ++b) {
          const Real sum = sum_four_over_group(dots[b], thread.lane, tiling.lanes_log2);
          if (thread.lane < 4) slots[k * kGroupPixels + b].dots.at[thread.lane] = sum;
        }
      };
      for_each_tap<V>(count, kernel_sums, gather_tap);
      __syncwarp();

      store_tap_gradients(p, thread, taps, lanes, row + own, col, own_covered, first, count, slots,
                          has_cotangent, d_offsets, d_mask, item);
    }
  });

  if (V::kFixed && g.d_kernel) {
    add_kernel_sums(p, tiling, thread, kernel_sums, end_tap - first_tap,
                    g.d_kernel.item<Real>(item) + int64_t{first_tap} * p.channels);
  }
}

}  // namespace

void other_gradients(const Device& device, const ConvParams& p, const ConvGradients& g,
                     Call& call) {
  if (p.weighting == Weighting::kScope) {
    if (g.d_kernel || g.d_kernel_offsets) scope_gradients(device, p, g, call);
    if (!g.d_offsets && !g.d_mask) return;
  }
  const auto vectorised = {p.x, p.kernel, g.d_out, g.d_offsets, g.d_kernel, g.clean_columns};
  dispatch_variant<4>(p, vectorised, [&](auto variant) {
    using V = decltype(variant);
    Tiling tiling = Tiling::of_channels<V>(p, kMinSummingLanesLog2, BlockChunks::kFillCacheLines);
    tiling.passes = FastDivmod(V::kFixed ? ceil_div(p.taps, kTapsPerRound) : 1);
    tiling.set_walk(p, kThreads<V>, V::kFixed ? kSummingTileHeight : kTileHeight,
                    kTileWidthLog2 + kWider<V>);
    const size_t shared = (kThreads<V> >> tiling.lanes_log2) * kGroupRecords * sizeof(Slot<V>);
    if (V::kFixed)
      tiling.fit_waves(p, kThreads<V>,
                       resident_blocks(offset_gradient_kernel<V>, kThreads<V>, shared));
    launch(device, offset_gradient_kernel<V>, item_grid(tiling.blocks(), p.items), kThreads<V>,
           shared, p, g, tiling, PerTapResult(device, p, tiling, g.d_offsets, p.offset_groups),
           PerTapResult(device, p, tiling, g.d_mask, p.offset_groups));
  });
}

}  // namespace jaxops::deform
