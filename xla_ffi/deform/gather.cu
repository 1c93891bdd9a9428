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
template <typename Real>
__device__ void put(Real* address, Real value, bool shared) {
  __builtin_assume(__isGlobal(address));
  if (shared) {
    atomicAdd(address, value);
  } else {
    *address = value;
  }
}

struct Sharing {
  bool offset_groups, scope_groups;
};

// Adds the block's sums to d_kernel. `cell_index` gives a cell's place there, or -1.
template <typename V, typename CellIndex>
__device__ void add_kernel_sums(const Problem& p, const Tiling& tiling, const Place& place,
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
  const int64_t item = grid_item();
  if (item >= p.items) return;
  const Place place(p, tiling, item, V::kWidth);
  const TapLocator taps(p, item, place.channel);
  const Plane<V, const T> x(p.x.item<const T>(item), p.cols.size, p.channels, place.channel);
  const Weights<V> weights(p, item, place.channel);
  const int64_t channel_offset = p.out_channel_offset(place.channel);
  const T* const d_out = g.d_out.item<const T>(item) + channel_offset;
  T* const columns = g.clean_columns.item<T>(item) + channel_offset;
  Real* const d_offsets = g.d_offsets.item<Real>(item);
  Real* const d_mask = g.d_mask.item<Real>(item);
  Real* const d_kernel_offsets = g.d_kernel_offsets.item<Real>(item);
  Slot<V>* const slots = dynamic_shared<Slot<V>>() + place.team * kTapsPerRound;
  const int lanes = 1 << tiling.lanes_log2;
  const unsigned team_mask = ((1u << lanes) - 1) << (threadIdx.x % kWarpSize - place.lane);

  const int first_tap = V::kFixed ? place.pass * kTapsPerRound : 0;
  const int end_tap = V::kFixed ? min(first_tap + kTapsPerRound, p.taps) : p.taps;
  const int windows_across = (p.cols.scope + kWindow - 1) / kWindow;
  const int window_top = place.pass / windows_across * kWindow;
  const int window_left = place.pass % windows_across * kWindow;
  const bool writes_taps = V::kFixed || place.pass == 0;
  Channels<V> kernel_sums[kKernelCells<V>] = {};

  walk_tile(p, tiling, place, [&](int row, int col, bool covered) {
    const int64_t pixel = place.pixel(p, row, col);
    const int64_t out_offset = pixel * p.out_pixel_stride();
    const bool active = covered && place.has_channels;
    Channels<V> cotangent = load_pack<V::kWidth>(d_out + out_offset, active && !V::kColumns);

    for (int first = first_tap; first < end_tap; first += kTapsPerRound) {
      const int count = min(kTapsPerRound, end_tap - first);
#pragma unroll 1
      for (int k = place.lane; k < kTapsPerRound; k += lanes) {
        Tap<Real> tap{};
        if (covered && k < count) tap = locate<V>(taps, row, col, first + k);
        slots[k].record = TapRecord<V>::of(p, tap, tap.mask);
        if constexpr (V::kScoped) {
          const Cell<Real> cell = tap.scope.inside ? tap.scope : Cell<Real>{};
          slots[k].row_shares = shares(cell.row - window_top, cell.down);
          slots[k].col_shares = shares(cell.col - window_left, cell.right);
        }
      }
      __syncwarp();

      unsigned live = __ballot_sync(kWholeWarp, any_nonzero(cotangent)) & team_mask ? ~0u : 0;
      const auto gather_tap = [&](int k, const TapRecord<V>& record,
                                  const Patch<V, V::kDisplaced>& patch, Channels<V>& fixed_sum) {
        const Channels<V> sample = patch.blend(record.image());
        Channels<V> weighted = cotangent;
        if constexpr (V::kColumns) {
          const int64_t offset = out_offset + int64_t{first + k} * p.column_width;
          weighted = load_pack<V::kWidth>(d_out + offset, active && k < count);
          if (__ballot_sync(kWholeWarp, any_nonzero(weighted)) & team_mask) live |= 1u << k;
          if (g.clean_columns && active && k < count) store_pack(columns + offset, sample);
        } else if constexpr (V::kFixed) {
          add_product(fixed_sum, cotangent, sample);
          weighted = cotangent * weights.of(record, first + k);
        } else if constexpr (V::kScoped) {
          const Channels<V> term = cotangent * sample;
          const Patch<V> scope = weights.patch(record);
          const auto row_shares = slots[k].row_shares, col_shares = slots[k].col_shares;
#pragma unroll
          for (int cell = 0; cell < kKernelCells<V>; ++cell) {
            add_product(kernel_sums[cell],
                        row_shares.at[cell / kWindow] * col_shares.at[cell % kWindow], term);
          }
          const Real sum = team_sums(scope.dots(term), place.lane, tiling.lanes_log2);
          if (place.lane < 4) slots[k].scope_dots.at[place.lane] = sum;
          if (!V::kDisplaced && !g.d_mask) return;
          weighted = cotangent * scope.blend(record.scope());
        }
        const Real sum = team_sums(patch.dots(weighted), place.lane, tiling.lanes_log2);
        if (place.lane < 4) slots[k].image_dots.at[place.lane] = sum;
      };

      // Only an unrolled loop keeps a fixed kernel's sums in registers.
      constexpr int kInFlight = V::kScoped ? 1 : 3;
#pragma unroll(V::kFixed ? kTapsPerRound / kInFlight : 1)
      for (int base = 0; base < kTapsPerRound; base += kInFlight) {
        if (base >= count) break;
        TapRecord<V> record[kInFlight];
        Patch<V, V::kDisplaced> patch[kInFlight];
#pragma unroll
        for (int k = 0; k < kInFlight; ++k) {
          record[k] = slots[base + k].record;
          patch[k].load(x, record[k].image());
        }
#pragma unroll
        for (int k = 0; k < kInFlight; ++k) {
          gather_tap(base + k, record[k], patch[k], kernel_sums[V::kFixed ? base + k : 0]);
        }
      }
      __syncwarp();

#pragma unroll 1
      for (int k = place.lane; covered && writes_taps && k < count; k += lanes) {
        Corners<Real> scope_dots{};
        if constexpr (V::kScoped) scope_dots = slots[k].scope_dots;
        const TapGradient<Real> d =
            tap_gradient(slots[k].record.tap(), slots[k].image_dots, scope_dots, live >> k & 1);
        const int64_t index = taps.offset_index(pixel, first + k);
        if (g.d_mask) put(d_mask + index, d.mask, sharing.offset_groups);
        if (V::kDisplaced && g.d_offsets) {
          put(d_offsets + 2 * index, d.dy, sharing.offset_groups);
          put(d_offsets + 2 * index + 1, d.dx, sharing.offset_groups);
        }
        if (V::kScoped && g.d_kernel_offsets) {
          Real* const pair = d_kernel_offsets + 2 * taps.scope_index(pixel, first + k);
          put(pair, d.scope_dy, sharing.scope_groups);
          put(pair + 1, d.scope_dx, sharing.scope_groups);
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
    tiling.passes = passes;
    tiling.set_walk(p, kThreads, knob("K_GW", kTileWidthLog2), knob("K_GH", kTileHeight));

    const int chunks = tiling.chunk_blocks << tiling.chunks_log2;
    const Sharing sharing{chunks > p.offset_groups, chunks > p.scope_groups};
    const auto zero_if = [&](bool shared, const Batched& result) {
      if (shared && result) device.zero(result.data, p.items * result.bytes_per_item);
    };
    zero_if(sharing.offset_groups, g.d_offsets);
    zero_if(sharing.offset_groups, g.d_mask);
    zero_if(sharing.scope_groups, g.d_kernel_offsets);

    const size_t shared = (kThreads >> tiling.lanes_log2) * kTapsPerRound * sizeof(Slot<V>);
    launch(device, gather_kernel<V>, item_grid(tiling.blocks(), p.items), kThreads, shared, p, g,
           tiling, sharing);
  });
}

}  // namespace jaxops::deform
