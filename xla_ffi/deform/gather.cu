// Every gradient but d_x, in one kernel: parallel over items, output pixels and chunks of channels.
//
// It reads the corners as the forward kernel does. Their dot products with the cotangent are
// summed over a team by shuffles, and the thread that located a tap turns them into its gradients.
// Each thread sums a part of d_kernel in registers while it walks its tile: kTapsPerRound taps of
// a fixed kernel, or a square window of a scope. A larger kernel takes one pass for each part.
#include "deform/record.cuh"
#include "deform/tiling.cuh"
#include "deform/variant.cuh"

namespace jaxops::deform {
namespace {

constexpr int kThreads = 128;
constexpr int kTileWidthLog2 = 3;
constexpr int kTileHeight = 64;
constexpr int kLeastLanesLog2 = 2;  // one thread for each corner
constexpr int kWindow = 4;          // the side of the scope's part

template <typename V>
constexpr int kKernelCells = V::kScoped ? kWindow * kWindow : V::kFixed ? kTapsPerRound : 1;

// The pixels that a team takes at once. A scope's sums leave registers for one.
template <typename V>
constexpr int kTeamPixels = V::kScoped ? 1 : 2;
// Odd, to spread teams over the banks.
template <typename V>
constexpr int kTeamSlots = kTeamPixels<V> * kTapsPerRound | 1;

// What a team keeps in shared memory for one tap.
template <typename V, bool = V::kScoped>
struct Slot {
  TapRecord<V> record;
  Corners<typename V::Real> image_dots;
};

template <typename V>
struct Slot<V, true> : Slot<V, false> {
  Corners<typename V::Real> scope_dots;
  // The tap's weight on the window's cell (a, b) is row_shares.at[a] * col_shares.at[b].
  Pack<typename V::Real, kWindow> row_shares, col_shares;
};

template <typename Real>
__device__ Pack<Real, kWindow> shares(int cell, Real fraction) {
  Pack<Real, kWindow> weights;
#pragma unroll
  for (int a = 0; a < kWindow; ++a) weights.at[a] = cell == a ? 1 - fraction : cell == a - 1 ? fraction : 0;
  return weights;
}

// Sums four numbers over a team in three or four shuffles: at each step a thread keeps half of
// its numbers and hands over the rest. Thread k < 4 of the team gets the sum of number k.
template <typename Real>
__device__ __forceinline__ Real team_sums(const Corners<Real>& v, int lane, int lanes_log2) {
  const bool odd = lane & 1, upper = lane & 2;
  const Real low =
      (odd ? v.at[1] : v.at[0]) + __shfl_xor_sync(kWholeWarp, odd ? v.at[0] : v.at[1], 1);
  const Real high =
      (odd ? v.at[3] : v.at[2]) + __shfl_xor_sync(kWholeWarp, odd ? v.at[2] : v.at[3], 1);
  const Real sum = (upper ? high : low) + __shfl_xor_sync(kWholeWarp, upper ? low : high, 2);
  const Real other = __shfl_xor_sync(kWholeWarp, sum, 4);
  return lanes_log2 > 2 ? sum + other : sum;
}

// Chunks that share a group add their parts of its gradient.
template <typename Real, int N>
__device__ void put(Real* address, const Pack<Real, N>& values, bool shared) {
  if (shared) return atomic_add_pack(address, values);
  __builtin_assume(__isGlobal(address));
#pragma unroll
  for (int i = 0; i < N; ++i) address[i] = values.at[i];
}

struct Sharing {
  bool offset_groups, scope_groups;
};

// Adds the block's sums to d_kernel. `cell_index` gives a cell's place there, or -1.
template <typename V, typename CellIndex>
__device__ void add_kernel_sums(const Problem& p, const Tiling& tiling, const Place<V>& place,
                                Channels<V> (&sums)[kKernelCells<V>], typename V::Real* d_kernel,
                                CellIndex&& cell_index) {
  // Threads this far apart hold the same channels.
  const int period = 1 << (tiling.lanes_log2 + tiling.chunks_log2);
  __shared__ Channels<V> partial[kThreads];
#pragma unroll
  for (int cell = 0; cell < kKernelCells<V>; ++cell) {
    const int64_t index = cell_index(cell);
    if (index < 0) continue;
    __syncthreads();
    partial[threadIdx.x] = sums[cell];
    __syncthreads();
    if (threadIdx.x / period != cell % (kThreads / kWarpSize) || !place.has_channels) continue;
    Channels<V> total{};
#pragma unroll 1
    for (int thread = threadIdx.x % period; thread < kThreads; thread += period) {
      add_product(total, typename V::Real{1}, partial[thread]);
    }
    atomic_add_pack(d_kernel + index * p.channels + place.channel, total);
  }
}

template <typename V>
__global__ void __launch_bounds__(kThreads, V::kScoped ? 3 : 4)
    gather_kernel(const __grid_constant__ Problem p, const __grid_constant__ Gradients g,
                  const Tiling tiling, const Sharing sharing) {
  using T = typename V::T;
  using Real = typename V::Real;
  constexpr int kPixels = kTeamPixels<V>;
  const int64_t item = grid_item();
  if (item >= p.items) return;
  const Place<V> place(p, tiling, item);
  const TapLocator taps(p, item, place.channel);
  const Plane<V, const T> x(p.x.item<const T>(item), p.cols.size, p.channels, place.channel);
  const Weights<V> weights(p, item, place.channel);
  const Output<V, const T> d_out(p, g.d_out.item<const T>(item), place.channel);
  const Output<V, T> columns(p, g.clean_columns.own_item<T>(item), place.channel);
  Slot<V>* const slots = dynamic_shared<Slot<V>>() + place.team * kTeamSlots<V>;
  const int lanes = 1 << tiling.lanes_log2;
  const auto team_any = [&](bool value) {
    const unsigned votes = __ballot_sync(kWholeWarp, value);
    return (votes >> (threadIdx.x % kWarpSize - place.lane) & ((1u << lanes) - 1)) != 0;
  };

  const int first_tap = V::kFixed ? place.pass * kTapsPerRound : 0;
  const int end_tap = V::kFixed ? min(first_tap + kTapsPerRound, p.taps) : p.taps;
  const int windows_across = (p.cols.scope + kWindow - 1) / kWindow;
  const int window_top = place.pass / windows_across * kWindow;
  const int window_left = place.pass % windows_across * kWindow;
  const bool writes_taps = V::kFixed || place.pass == 0;
  Channels<V> kernel_sums[kKernelCells<V>] = {};

  walk_tile<kPixels>(p, tiling, place, [&](int row, int col) {
    // This thread locates, and later finishes, every `lanes`-th slot: all of one pixel.
    const int own_row = row + place.lane % kPixels;
    const bool own_covered = place.covers(p, own_row, col);
    bool active[kPixels];
    Channels<V> cotangents[kPixels];
#pragma unroll
    for (int b = 0; b < kPixels; ++b) {
      active[b] = place.has_channels && place.covers(p, row + b, col);
      if constexpr (!V::kColumns) {
        cotangents[b] = load_pack<V::kWidth>(d_out.at(place.pixel(p, row + b, col)), active[b]);
      }
    }

    for (int first = first_tap; first < end_tap; first += kTapsPerRound) {
      const int count = min(kTapsPerRound, end_tap - first);
#pragma unroll 1
      for (unsigned s = place.lane; s < kPixels * count; s += lanes) {
        Tap<Real> tap{};
        if (own_covered) tap = locate<V>(taps, own_row, col, first + s / kPixels);
        slots[s].record = TapRecord<V>::of(p, tap, tap.mask);
        if constexpr (V::kScoped) {
          const Cell<Real> cell = tap.scope.inside ? tap.scope : Cell<Real>{};
          slots[s].row_shares = shares(cell.row - window_top, cell.down);
          slots[s].col_shares = shares(cell.col - window_left, cell.right);
        }
      }
      __syncwarp();

      unsigned live = 0;  // bit k: tap k of this thread's own pixel has a non-zero cotangent
      const auto note_live = [&](int b, unsigned bits) {
        if (team_any(any_nonzero(cotangents[b])) && b == place.lane % kPixels) live |= bits;
      };
#pragma unroll
      for (int b = 0; b < kPixels && !V::kColumns; ++b) note_live(b, ~0u);

      const auto gather_tap = [&](int k, Channels<V>& fixed_sum) {
        TapRecord<V> record[kPixels];
        Patch<V, V::kDisplaced> patch[kPixels];
#pragma unroll
        for (int b = 0; b < kPixels; ++b) {
          record[b] = slots[k * kPixels + b].record;
          patch[b].load(x, record[b].image());
          if constexpr (V::kColumns) {
            cotangents[b] =
                load_pack<V::kWidth>(d_out.at(place.pixel(p, row + b, col), first + k), active[b]);
          }
        }
        Channels<V> weight;
        if constexpr (V::kFixed) weight = weights.fixed(first + k);
#pragma unroll
        for (int b = 0; b < kPixels; ++b) {
          Slot<V>& slot = slots[k * kPixels + b];
          const Channels<V> sample = patch[b].blend(record[b].image());
          Channels<V> weighted = cotangents[b];
          if constexpr (V::kColumns) {
            note_live(b, 1u << k);
            if (g.clean_columns && active[b]) {
              store_pack(columns.at(place.pixel(p, row + b, col), first + k), sample);
            }
          } else if constexpr (V::kFixed) {
            add_product(fixed_sum, cotangents[b], sample);
            weighted = weighted * weight;
          } else if constexpr (V::kScoped) {
            const Channels<V> term = cotangents[b] * sample;
            const Patch<V> scope = weights.patch(record[b]);
            const auto row_shares = slot.row_shares, col_shares = slot.col_shares;
#pragma unroll
            for (int cell = 0; cell < kKernelCells<V>; ++cell) {
              add_product(kernel_sums[cell],
                          row_shares.at[cell / kWindow] * col_shares.at[cell % kWindow], term);
            }
            const Real sum = team_sums(scope.dots(term), place.lane, tiling.lanes_log2);
            if (place.lane < 4) slot.scope_dots.at[place.lane] = sum;
            if (!V::kDisplaced && !g.d_mask) continue;
            weighted = weighted * scope.blend(record[b].scope());
          }
          const Real sum = team_sums(patch[b].dots(weighted), place.lane, tiling.lanes_log2);
          if (place.lane < 4) slot.image_dots.at[place.lane] = sum;
        }
      };
      if constexpr (V::kFixed) {
        // Only an unrolled loop keeps the sums in registers.
#pragma unroll
        for (int k = 0; k < kTapsPerRound; ++k) {
          if (k < count) gather_tap(k, kernel_sums[k]);
        }
      } else {
#pragma unroll 1
        for (int k = 0; k < count; ++k) gather_tap(k, kernel_sums[0]);
      }
      __syncwarp();

      if (!own_covered || !writes_taps) continue;
      const auto pixel = place.pixel(p, own_row, col);
#pragma unroll 1
      for (unsigned s = place.lane; s < kPixels * count; s += lanes) {
        const int k = s / kPixels;
        Corners<Real> scope_dots{};
        if constexpr (V::kScoped) scope_dots = slots[s].scope_dots;
        const TapGradient<Real> d =
            tap_gradient(slots[s].record.tap(), slots[s].image_dots, scope_dots, live >> k & 1);
        const int64_t index = taps.offset_index(pixel, first + k);
        if (g.d_mask) {
          put<Real, 1>(g.d_mask.own_item<Real>(item) + index, {d.mask}, sharing.offset_groups);
        }
        if (V::kDisplaced && g.d_offsets) {
          put<Real, 2>(g.d_offsets.own_item<Real>(item) + 2 * index, {d.dy, d.dx}, sharing.offset_groups);
        }
        if (V::kScoped && g.d_kernel_offsets) {
          put<Real, 2>(g.d_kernel_offsets.own_item<Real>(item) + 2 * taps.scope_index(pixel, first + k),
              {d.scope_dy, d.scope_dx}, sharing.scope_groups);
        }
      }
    }
  });

  if constexpr (V::kFixed || V::kScoped) {
    if (!g.d_kernel) return;
    add_kernel_sums<V>(p, tiling, place, kernel_sums, g.d_kernel.item<Real>(item),
                       [&](int cell) -> int64_t {
                         if (V::kFixed) return first_tap + cell < p.taps ? first_tap + cell : -1;
                         const int a = window_top + cell / kWindow, b = window_left + cell % kWindow;
                         const bool inside = a < p.rows.scope && b < p.cols.scope;
                         return inside ? int64_t{a} * p.cols.scope + b : -1;
                       });
  }
}

}  // namespace

void gather_gradients(const Device& device, const Problem& p, const Gradients& g, Call&) {
  dispatch_variant<4>(p, {p.x, p.kernel, g.d_out, g.d_kernel, g.clean_columns}, [&](auto variant) {
    using V = decltype(variant);
    Tiling tiling = Tiling::of_channels<V>(p, kLeastLanesLog2, true);
    int64_t passes = V::kFixed ? ceil_div(p.taps, kTapsPerRound) : 1;
    if (V::kScoped && g.d_kernel) {
      passes = ceil_div(p.rows.scope, kWindow) * ceil_div(p.cols.scope, kWindow);
    }
    require(passes <= INT32_MAX, "the kernel needs ", passes, " passes, more than a grid holds");
    tiling.passes = Divisor(passes);
    tiling.set_walk(p, kThreads, kTeamPixels<V>, knob("K_GW", kTileWidthLog2), knob("K_GH", kTileHeight));

    const int chunks = tiling.chunk_blocks.value() << tiling.chunks_log2;
    const Sharing sharing{chunks > p.offset_groups, chunks > p.scope_groups};
    const auto zero_if = [&](bool shared, const Batched& result) {
      if (shared && result) device.zero(result.data, p.items * result.bytes_per_item);
    };
    zero_if(sharing.offset_groups, g.d_offsets);
    zero_if(sharing.offset_groups, g.d_mask);
    zero_if(sharing.scope_groups, g.d_kernel_offsets);

    const size_t shared = (kThreads >> tiling.lanes_log2) * kTeamSlots<V> * sizeof(Slot<V>);
    launch(device, gather_kernel<V>, item_grid(tiling.blocks(), p.items), kThreads, shared, p, g,
           tiling, sharing);
  });
}

}  // namespace jaxops::deform
