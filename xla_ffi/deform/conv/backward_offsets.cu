// d_offsets, d_mask and a fixed kernel's gradient: parallel as the forward kernel is.
//
// The corners' dot products with the cotangent are summed over a team by shuffles, and the thread
// that located a tap turns them into its gradients. Each thread sums kTapsPerRound taps of d_kernel
// in registers while it walks its tile; a larger kernel takes several passes.
#include "deform/conv/backward_scope.cuh"
#include "deform/conv/tap_gradient.cuh"
#include "deform/conv/variant.cuh"

namespace jaxops::deform {
namespace {

// The usual variant has the fewest warps to hide a miss in L1, so its blocks are twice as wide.
template <typename V>
constexpr int kWider = V::kFixed && V::kWidth > 1;
template <typename V>
constexpr int kThreads = 128 << kWider<V>;
constexpr int kSummingTileHeight = 64;  // tall, so that few blocks add to d_kernel
constexpr int kMostCleared = 1024;  // vectors for a thread: beyond, too few blocks would share them

template <typename V>
struct Slot {
  TapRecord<V> record;
  Corners<typename V::Real> dots;
};

// Adds the block's sums for `count` taps to d_kernel.
template <typename V>
__device__ void add_kernel_sums(const Problem& p, const Tiling& tiling, const Place<V>& place,
                                const Channels<V> (&sums)[kTapsPerRound], int count,
                                typename V::Real* d_kernel) {
  // Threads this far apart hold the same channels.
  const int period_log2 = tiling.lanes_log2 + tiling.chunks_log2, period = 1 << period_log2;
  __shared__ Channels<V> partial[kThreads<V>];
#pragma unroll
  for (int k = 0; k < kTapsPerRound; ++k) {
    __syncthreads();
    partial[threadIdx.x] = sums[k];
    __syncthreads();
    if (threadIdx.x >= period || !place.has_channels || k >= count) continue;
    Channels<V> total{};
#pragma unroll 4
    for (int thread = threadIdx.x; thread < kThreads<V>; thread += period) {
      add_product(total, 1, partial[thread]);
    }
    atomic_add_pack(d_kernel + int64_t{k} * p.channels + place.channel, total);
  }
}

// Zeroes a buffer a little at a time, while the memory has nothing else to do.
struct Clearing {
  uint4* data;
  unsigned per_block;  // in runs of a vector for each thread
  int64_t vectors;

  __device__ void run(unsigned index, int threads) const {
    const int64_t place =
        ((grid_item() * gridDim.x + blockIdx.x) * per_block + index) * threads + threadIdx.x;
    if (index < per_block && place < vectors) __stcs(data + place, uint4{});
  }
};

template <typename V>
__global__ void __launch_bounds__(kThreads<V>, V::kFixed || V::kScoped ? 4 >> kWider<V> : 6)
    gather_kernel(const __grid_constant__ Problem p, const __grid_constant__ Gradients g,
                  const Tiling tiling, const PerTapResult d_offsets, const PerTapResult d_mask,
                  const Clearing clearing) {
  using T = typename V::T;
  using Real = typename V::Real;
  const int64_t item = grid_item();
  if (item >= p.items) return;
  const Place<V> place(p, tiling, item);
  const TapLocator taps(p, item, place.channel);
  const Plane<V, const T> x(p.x.item<const T>(item), p.cols.size, p.channels, place.channel);
  const Weights<V> weights(p, item, place.channel);
  const Output<V, const T> d_out(p, g.d_out.item<const T>(item), place.channel);
  const Output<V, T> columns(p, g.clean_columns.own_item<T>(item), place.channel);
  Slot<V>* const slots = dynamic_shared<Slot<V>>() + place.team * kTeamRecords;
  const int lanes = 1 << tiling.lanes_log2;
  const int first_tap = V::kFixed ? place.pass * kTapsPerRound : 0;
  const int end_tap = V::kFixed ? min(first_tap + kTapsPerRound, p.taps) : p.taps;
  Channels<V> kernel_sums[kTapsPerRound] = {};
  unsigned cleared = 0;

  walk_tile(p, tiling, place, [&](int row, int col) {
    // This thread locates, and later finishes, every `lanes`-th slot: all of one pixel.
    const int own = place.lane % kTeamPixels;
    const bool own_covered = place.covers(p, row + own, col);
    bool active[kTeamPixels];
    Channels<V> cotangents[kTeamPixels];
#pragma unroll
    for (int b = 0; b < kTeamPixels; ++b) {
      active[b] = place.has_channels && place.covers(p, row + b, col);
      if constexpr (!V::kColumns) {
        cotangents[b] = load_pack<V::kWidth>(d_out.at(place.pixel(p, row + b, col)), active[b]);
      }
    }

    expect_pixels(p, x, row + own, col);
    if constexpr (kWider<V>) {  // the next step's cotangent, and every third of its offsets
      const auto next = place.pixel(p, place.real_row(p, row + own + tiling.step(kThreads<V>)),
                                    place.real_col(p, col));
      if (V::kDisplaced) prefetch(taps.offset_address(next, min(place.lane / 2 * 3, p.taps - 1)));
      prefetch(d_out.at(next));
    }
#pragma unroll
    for (int b = 0; b < kTeamPixels; ++b) clearing.run(cleared++, kThreads<V>);

    for (int first = first_tap; first < end_tap; first += kTapsPerRound) {
      const int count = min(kTapsPerRound, end_tap - first);
      with_locator<V>(p, taps, [&](auto locate) {
#pragma unroll 1
        for (unsigned s = place.lane; s < kTeamPixels * count; s += lanes) {
          const Tap<Real> tap =
              locate(place.real_row(p, row + own), place.real_col(p, col), first + s / kTeamPixels);
          slots[s].record = TapRecord<V>::of(p, for_backward(tap));
        }
      });
      __syncwarp();

      unsigned live = 0;  // bit k: tap k of this thread's own pixel has a non-zero cotangent
      const auto note_live = [&](int b, unsigned bits) {
        const unsigned votes = __ballot_sync(kWholeWarp, any_nonzero(cotangents[b]));
        const unsigned team_votes =
            votes >> (threadIdx.x % kWarpSize - place.lane) & ((1 << lanes) - 1);
        if (team_votes && b == own) live |= bits;
      };
#pragma unroll
      for (int b = 0; b < kTeamPixels && !V::kColumns; ++b) note_live(b, ~0u);

      const auto gather_tap = [&](int k, Channels<V>& kernel_sum) {
        TapRecord<V> record[kTeamPixels];
        Patch<V, V::kDisplaced> patch[kTeamPixels];
#pragma unroll
        for (int b = 0; b < kTeamPixels; ++b) {
          record[b] = slots[k * kTeamPixels + b].record;
          patch[b].load(x, record[b].image());
          if constexpr (V::kColumns) {
            cotangents[b] =
                load_pack<V::kWidth>(d_out.at(place.pixel(p, row + b, col), first + k), active[b]);
          }
        }
        Channels<V> weight;
        if constexpr (V::kFixed) weight = weights.fixed(first + k);
        Corners<Real> dots[kTeamPixels];
#pragma unroll
        for (int b = 0; b < kTeamPixels; ++b) {
          const Channels<V> sample = patch[b].blend(record[b].image());
          if constexpr (V::kColumns) {
            note_live(b, 1u << k);
            if (g.clean_columns && active[b]) {
              store_pack(columns.at(place.pixel(p, row + b, col), first + k), sample);
            }
          }
          if constexpr (V::kFixed) add_product(kernel_sum, cotangents[b], sample);
          if constexpr (V::kScoped) weight = weights.scoped(record[b]);
          dots[b] = patch[b].dots(V::kFixed || V::kScoped ? cotangents[b] * weight : cotangents[b]);
        }
#pragma unroll
        for (int b = 0; b < kTeamPixels; ++b) {
          const Real sum = team_sums(dots[b], place.lane, tiling.lanes_log2);
          if (place.lane < 4) slots[k * kTeamPixels + b].dots.at[place.lane] = sum;
        }
      };
      if constexpr (V::kFixed) {
        // Only fixed indices keep the sums in registers, and a loop unrolled in full would not fit
        // the instruction cache. So the sums move round.
        constexpr int kUnrolled = 3;
        static_assert(kTapsPerRound == 3 * kUnrolled);
#pragma unroll 1
        for (int k = 0; k < kTapsPerRound; k += kUnrolled) {
#pragma unroll
          for (int i = 0; i < kUnrolled; ++i) {
            Channels<V> sum = kernel_sums[i];
            if (k + i < count) gather_tap(k + i, sum);
            kernel_sums[i] = kernel_sums[i + kUnrolled];
            kernel_sums[i + kUnrolled] = kernel_sums[i + 2 * kUnrolled];
            kernel_sums[i + 2 * kUnrolled] = sum;
          }
        }
      } else {
#pragma unroll 1
        for (int k = 0; k < count; ++k) gather_tap(k, kernel_sums[0]);
      }
      __syncwarp();

      // All lanes make every turn, or nvcc would check before each shuffle that they are together.
#pragma unroll 1
      for (unsigned base = 0; base < kTeamPixels * count; base += lanes) {
        const bool wanted = own_covered && base + place.lane < kTeamPixels * count;
        const unsigned s = wanted ? base + place.lane : place.lane;
        const int k = s / kTeamPixels;
        const CellRecord<V> image = slots[s].record.image();
        const Tap<Real> tap{image.cell(), {}, image.scale, image.poisoned()};
        const Interpolated<Real> d = image_gradient(tap, slots[s].dots, live >> k & 1);
        const int64_t index = taps.offset_index(place.pixel(p, row + own, col), first + k);
        d_mask.put<V, 1>(item, index, {d.value}, wanted);
        if (V::kDisplaced) d_offsets.put<V, 2>(item, index, {d.row_slope, d.col_slope}, wanted);
      }
    }
  });

  JAXOPS_ROLLED
  while (cleared < clearing.per_block) clearing.run(cleared++, kThreads<V>);
  if (V::kFixed && g.d_kernel) {
    add_kernel_sums(p, tiling, place, kernel_sums, end_tap - first_tap,
                    g.d_kernel.item<Real>(item) + int64_t{first_tap} * p.channels);
  }
}

}  // namespace

void other_gradients(const Device& device, const Problem& p, const Gradients& g, Call& call) {
  if (p.weighting == Weighting::kScope) {
    if (g.d_kernel || g.d_kernel_offsets) scope_gradients(device, p, g, call);
    if (!g.d_offsets && !g.d_mask) return device.zero(g.d_x.data, g.stale_bytes);
  }
  const auto packed = {p.x, p.kernel, g.d_out, g.d_offsets, g.d_kernel, g.clean_columns};
  dispatch_variant<4>(p, packed, [&](auto variant) {
    using V = decltype(variant);
    Tiling tiling = Tiling::of_channels<V>(p, kLeastSummingLanesLog2, true);
    tiling.passes = Divisor(V::kFixed ? ceil_div(p.taps, kTapsPerRound) : 1);
    tiling.set_walk(p, kThreads<V>, V::kFixed ? kSummingTileHeight : kTileHeight,
                    kTileWidthLog2 + kWider<V>);
    const size_t shared = (kThreads<V> >> tiling.lanes_log2) * kTeamRecords * sizeof(Slot<V>);
    if (V::kFixed)
      tiling.fit_waves(p, kThreads<V>, resident_blocks(gather_kernel<V>, kThreads<V>, shared));
    const int64_t vectors = g.stale_bytes / sizeof(uint4);
    const int64_t per_block = ceil_div(vectors, tiling.blocks() * p.items * kThreads<V>);
    Clearing clearing{};
    if (g.d_x.aligned(sizeof(uint4)) && g.stale_bytes % sizeof(uint4) == 0 &&
        per_block <= kMostCleared) {
      clearing = {g.d_x.own_item<uint4>(0), unsigned(per_block), vectors};
    } else {
      device.zero(g.d_x.data, g.stale_bytes);
    }
    launch(device, gather_kernel<V>, item_grid(tiling.blocks(), p.items), kThreads<V>, shared, p, g,
           tiling, PerTapResult(device, p, tiling, g.d_offsets, p.offset_groups),
           PerTapResult(device, p, tiling, g.d_mask, p.offset_groups), clearing);
  });
}

}  // namespace jaxops::deform
