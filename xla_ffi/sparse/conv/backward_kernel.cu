// The kernel's gradient on tensor cores: each tile of it is summed over the pairs of each slot.
//
// The gathers bound this. A narrow tile belongs to a warp, which loads both operands straight to
// registers: eight lanes share a pair, and each takes an eighth of the channels. On Hopper a wide
// 16-bit tile belongs to a block, so that each row is gathered less often.
#include "core/mma/warpgroup_gemm.cuh"
#include "sparse/conv/dispatch.cuh"

namespace jaxops::sparse {

constexpr int kGradientThreads = 128, kGradientWarps = kGradientThreads / kWarpSize;
constexpr int kChannelMultiple = 8;

struct GradientLayout {
  Batched x, dy;  // with groups of these widths:
  int ins, outs;
  Divisor in_tiles, out_tiles, groups;
  int64_t tasks;        // a tile of a slot each
  float* partial_sums;  // by item, slot, input channel, group and output channel
};

// Past the end of a share, it has no rows.
__device__ __forceinline__ Pair load_pair(const int2* pairs, unsigned index, const Share& share) {
  uint2 bits = {~0u, ~0u};
  load_if(bits, pairs + index, index < share.end);
  return {int(bits.x), int(bits.y)};
}

// `width` adjacent channels of each of a lane's pairs, which fill two words of a fragment.
template <typename T, int width>
struct Slices {
  static constexpr int kPairs = 8 / sizeof(T), kWords = width * sizeof(T) / 4;
  static constexpr int kLoads = kWords > 4 ? 2 : 1;
  using Bits = std::conditional_t<kWords == 1, float, PackBits<T, width / kLoads>>;

  Pack<Bits, kLoads> of_pair[kPairs];

  __device__ void load(int pair, const T* address, bool wanted) {
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      of_pair[pair].at[i] = {};
      load_if(of_pair[pair].at[i], reinterpret_cast<const Bits*>(address) + i, wanted);
    }
  }

  // One channel of the first or the second half of the pairs.
  __device__ uint32_t word(int channel, int half) const {
    const auto words = [&](int pair) { return bit_cast<Pack<uint32_t, kWords>>(of_pair[pair]); };
    if constexpr (sizeof(T) == 4) {
      return tile_word<T>(words(half).at[channel]);
    } else {
      return __byte_perm(words(2 * half).at[channel / 2], words(2 * half + 1).at[channel / 2],
                         channel % 2 ? 0x7632 : 0x5410);
    }
  }
};

template <typename T, int in_width, int out_width>
__global__ void __launch_bounds__(kGradientThreads)
    kernel_gradient_kernel(const __grid_constant__ KernelGradient p,
                           const __grid_constant__ GradientLayout layout) {
#if __CUDA_ARCH__ >= 800
  constexpr int kPairs = Slices<T, in_width>::kPairs, kStep = 4 * kPairs;
  const int64_t item = grid_item();
  const int lane = threadIdx.x % kWarpSize;
  int slot = blockIdx.x * kGradientWarps + threadIdx.x / kWarpSize;
  if (item >= p.items || slot >= layout.tasks) return;
  const int first_out = layout.out_tiles.take(slot) * 8 * out_width;
  const int in = (layout.in_tiles.take(slot) * 8 + lane / 4) * in_width;
  const int out = first_out + lane / 4 * out_width, group = layout.groups.take(slot);
  const T* const x = opaque(layout.x.item<const T>(item) + group * layout.ins + in);
  const T* const dy = opaque(layout.dy.item<const T>(item) + group * layout.outs + out);
  const unsigned x_pitch = p.groups * layout.ins, dy_pitch = p.groups * layout.outs;
  const int2* const all_pairs = p.pairs.item<const int2>(item);
  const Share share = p.share(item, slot);
  const unsigned stride = share.parts * kStep;

  // The pairs are loaded two steps ahead, and their rows one.
  Pair pairs[kPairs];
  Slices<T, in_width> inputs;
  Slices<T, out_width> cotangents;
  const auto load_pairs = [&](unsigned first) {
#pragma unroll
    for (int i = 0; i < kPairs; ++i)
      pairs[i] = load_pair(all_pairs, first + 4 * i + lane % 4, share);
  };
  const auto load_rows = [&] {
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      const bool exists = p.orient(pairs[i]);
      inputs.load(i, x + uint64_t{unsigned(pairs[i].source)} * x_pitch, exists && in < layout.ins);
      cotangents.load(i, dy + uint64_t{unsigned(pairs[i].row)} * dy_pitch,
                      exists && out < layout.outs);
    }
  };

  float sums[in_width / 2][out_width][4] = {};
  unsigned first = share.begin + share.part * kStep;
  load_pairs(first);
  load_rows();
  load_pairs(first + stride);
#pragma unroll 1
  for (; first < share.end; first += stride) {
    uint32_t a[in_width / 2][4], b[out_width][2];
#pragma unroll
    for (int i = 0; i < 2 * in_width; ++i)
      a[i / 4][i % 4] = inputs.word(i / 4 * 2 + i % 2, i / 2 % 2);
#pragma unroll
    for (int i = 0; i < 2 * out_width; ++i) b[i / 2][i % 2] = cotangents.word(i / 2, i % 2);
    load_rows();
    load_pairs(first + 2 * stride);
#pragma unroll
    for (int i = 0; i < in_width / 2; ++i) {
#pragma unroll
      for (int j = 0; j < out_width; ++j) add_warp_product<T>(sums[i][j], a[i], b[j][0], b[j][1]);
    }
  }

  // A lane has the input channels that it loaded, and the output channels of two adjacent slices.
  const int column = first_out + lane % 4 * 2 * out_width;
  float* const partial = layout.partial_sums + group * layout.outs + column +
                         ((item * p.slots + slot) * layout.ins + in) * dy_pitch;
#pragma unroll
  for (int i = 0; i < in_width; ++i) {
#pragma unroll
    for (int j = 0; j < 2 * out_width; j += 4) {
      Pack<float, 4> run;
#pragma unroll
      for (int c = j; c < j + 4; ++c)
        run.at[c - j] = sums[i / 2][c % out_width][i % 2 * 2 + c / out_width];
      if (in < layout.ins && column + j < layout.outs)
        store_pack(partial + int64_t{i} * dy_pitch + j, run);
    }
  }
#endif
}

// Two teams share the cotangents. Eight threads copy a row of a tile.
constexpr int kWideTeams = 2, kWideThreads = kWideTeams * kTeamThreads,
              kWideSide = kWideTeams * kTeamRows;
// Without wgmma, as in a build for plain sm_90, the kernel is empty. Its bound tells the host so.
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
constexpr int kWideBound = kWideThreads;
#else
constexpr int kWideBound = kWarpSize;
#endif
constexpr int kWideStages = 3, kWideStageBytes = 2 * kWideTeams * kTeamTileBytes;

template <typename T>
__global__ void __launch_bounds__(kWideBound, 2)
    wide_gradient_kernel(const __grid_constant__ KernelGradient p,
                         const __grid_constant__ GradientLayout layout) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  constexpr int kRowsAtOnce = kWideThreads / kTileRowVectors, kPairs = kTeamRows / kRowsAtOnce;
  const int64_t item = grid_item();
  if (item >= p.items) return;
  int slot = blockIdx.x;
  const int first_out = layout.out_tiles.take(slot) * kWideSide;
  const int first_in = layout.in_tiles.take(slot) * kWideSide, group = layout.groups.take(slot);
  const int row = threadIdx.x / kTileRowVectors, vector = threadIdx.x % kTileRowVectors;
  const int in = first_in + vector * kChannelMultiple, out = first_out + vector * kChannelMultiple;
  const T* const x = opaque(layout.x.item<const T>(item) + group * layout.ins + in);
  const T* const dy = opaque(layout.dy.item<const T>(item) + group * layout.outs + out);
  const unsigned x_pitch = p.groups * layout.ins, dy_pitch = p.groups * layout.outs;
  const Share share = p.share(item, slot);
  const int2* const all_pairs = p.pairs.item<const int2>(item);
  const unsigned stride = share.parts * kTeamRows, begin = share.begin + share.part * kTeamRows;
  const int steps =
      __shfl_sync(kWholeWarp, begin < share.end ? (share.end - 1 - begin) / stride + 1 : 0, 0);
  const SharedAddress stages = shared_address(aligned_for_tiles(dynamic_shared<char>()));

  Pair pairs[kPairs];
  unsigned next = begin + row;
  const auto load_pairs = [&] {
#pragma unroll
    for (int i = 0; i < kPairs; ++i) pairs[i] = load_pair(all_pairs, next + i * kRowsAtOnce, share);
    next += stride;
  };
  const auto fill = [&](int stage) {
    const SharedAddress first =
        stages + stage * kWideStageBytes + tile_vector(row, vector) * sizeof(uint4);
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      const bool exists = p.orient(pairs[i]);
      const T* const input = x + uint64_t{unsigned(pairs[i].source)} * x_pitch;
      const T* const cotangent = dy + uint64_t{unsigned(pairs[i].row)} * dy_pitch;
#pragma unroll
      for (int tile = 0; tile < 2 * kWideTeams; ++tile) {
        const bool is_input = tile < kWideTeams;
        const int channel = (is_input ? tile : tile - kWideTeams) * kTeamRows;
        copy_vector(first + tile * kTeamTileBytes + i * kRowsAtOnce * kTileRowBytes,
                    (is_input ? input : cotangent) + channel,
                    exists && channel < (is_input ? layout.ins - in : layout.outs - out));
      }
    }
    close_copies();
    load_pairs();
  };

  TeamProduct<T, kWideSide, true> product;
  const int team = warp_index() / kTeamWarps;
  load_pairs();
#pragma unroll 1
  for (int stage = 0; stage < kWideStages - 1; ++stage) fill(stage);
#pragma unroll 1
  for (int step = 0, stage = 0, spare = kWideStages - 1; step < steps; ++step) {
    await_copies<kWideStages - 2>();
    publish_tiles();
    __syncthreads();
    const SharedAddress tiles = stages + stage * kWideStageBytes;
    product.start(tiles + team * kTeamTileBytes, tiles + kWideTeams * kTeamTileBytes);
    fill(spare);
    product.finish();
    spare = stage, stage = stage + 1 < kWideStages ? stage + 1 : 0;
  }
  await_copies<0>();

  const int team_in = first_in + team * kTeamRows;
  float* const partial = layout.partial_sums + group * layout.outs + first_out +
                         ((item * p.slots + slot) * layout.ins + team_in) * dy_pitch;
  product.for_each_pair([&](int r, int column, const Pack<float, 2>& sums) {
    if (r < layout.ins - team_in && column < layout.outs - first_out) {
      store_pack(partial + int64_t{r} * dy_pitch + column, sums);
    }
  });
#endif
}

constexpr int kAddingThreads = 256;

// `slices` threads share four elements of the gradient, so that many slots make no long chain.
__global__ void __launch_bounds__(kAddingThreads)
    add_slots_kernel(const __grid_constant__ KernelGradient p,
                     const __grid_constant__ GradientLayout layout, int slices) {
  __shared__ Pack<float, 4> passing[kAddingThreads];
  const int64_t item = grid_item();
  if (item >= p.items) return;
  const int tap = blockIdx.x % p.taps, runs = kAddingThreads / slices, slice = threadIdx.x / runs;
  const int pitch = p.groups * layout.outs;
  const int64_t size = int64_t{layout.ins} * pitch;
  const int64_t first = (int64_t{blockIdx.x / p.taps} * runs + threadIdx.x % runs) * 4;
  Pack<float, 4> sum = {};
  if (first < size) {
    const int end = p.first_slot(item, tap + 1);
#pragma unroll 4
    for (int slot = p.first_slot(item, tap) + slice; slot < end; slot += slices) {
      add_product(sum, 1.f,
                  load_pack<4>(layout.partial_sums + (item * p.slots + slot) * size + first));
    }
  }
  passing[threadIdx.x] = sum;
  __syncthreads();
  if (slice > 0 || first >= size) return;
  for (int other = 1; other < slices; ++other)
    add_product(sum, 1.f, passing[threadIdx.x + other * runs]);
  const int in = first / pitch, group = first % pitch / layout.outs, out = first % layout.outs;
  const int64_t place = ((int64_t{tap} * p.ins + in) * p.groups + group) * p.outs + out;
#pragma unroll
  for (int c = 0; c < 4; ++c) {
    if (in < p.ins && out + c < p.outs) p.d_kernel.own_floats(item).store(place + c, sum.at[c]);
  }
}

// Calls `body` with the channels that a lane takes of this many, as a constant.
template <typename Body>
void dispatch_slice(int channels, const Body& body) {
  if (channels <= 16) return body(std::integral_constant<int, 2>{});
  if (channels <= 32) return body(std::integral_constant<int, 4>{});
  body(std::integral_constant<int, 8>{});
}

// How a kernel divides its work.
struct Tiling {
  void (*kernel)(KernelGradient, GradientLayout);
  int ins, outs, threads, tasks_per_block, shared_bytes;
};

template <typename T>
Tiling choose_tiling(const GradientLayout& layout) {
  if constexpr (sizeof(T) == 2) {
    if (std::min(layout.ins, layout.outs) > kTeamRows &&
        attributes_of(wide_gradient_kernel<T>).maxThreadsPerBlock == kWideThreads) {
      return {wide_gradient_kernel<T>,
              kWideSide,
              kWideSide,
              kWideThreads,
              1,
              kWideStages * kWideStageBytes + kTileAlignment};
    }
  }
  Tiling tiling;
  dispatch_slice(layout.ins, [&](auto in_width) {
    dispatch_slice(layout.outs, [&](auto out_width) {
      tiling = {kernel_gradient_kernel<T, decltype(in_width)::value, decltype(out_width)::value>,
                8 * in_width,
                8 * out_width,
                kGradientThreads,
                kGradientWarps,
                0};
    });
  });
  return tiling;
}

static void launch_gradient(const Device& device, Call& call, KernelGradient p,
                            GradientLayout layout, const Tiling& tiling) {
  layout.in_tiles = Divisor(ceil_div(layout.ins, tiling.ins));
  layout.out_tiles = Divisor(ceil_div(layout.outs, tiling.outs));
  const int64_t tiles = product({p.groups, layout.in_tiles.value(), layout.out_tiles.value()});
  // Whole waves of tasks: as few as leave enough slots to share out among the taps.
  const int64_t wave =
      resident_blocks(tiling.kernel, tiling.threads, tiling.shared_bytes) * tiling.tasks_per_block;
  const int64_t least = product({2 * p.taps, tiles, p.items});
  p.slots = std::min<int64_t>(p.slots, ceil_div(least, wave) * wave / tiles / p.items);
  layout.tasks = p.slots * tiles;
  require(layout.tasks <= INT32_MAX, "the kernel has too many elements");
  const int64_t size = product({layout.ins, p.groups, layout.outs});
  layout.partial_sums = call.scratch<float>(product({p.items, p.slots, size}));
  launch(device, tiling.kernel, item_grid(ceil_div(layout.tasks, tiling.tasks_per_block), p.items),
         tiling.threads, tiling.shared_bytes, p, layout);

  const int slices = 1 << std::clamp(ceil_log2(p.slots / p.taps) - 2, 0, 5);
  launch(device, add_slots_kernel,
         item_grid(p.taps * ceil_div(size / 4 * slices, kAddingThreads), p.items), kAddingThreads,
         0, p, layout, slices);
}

void kernel_gradient(const Device& device, Call& call, KernelGradient p) {
  const auto run = [&](auto element) {
    using T = decltype(element);
    GradientLayout layout{};
    layout.ins = round_up(p.ins, kChannelMultiple);
    layout.outs = round_up(p.outs, kChannelMultiple);
    layout.groups = Divisor(p.groups);
    layout.x =
        padded_groups<T>(device, call, p.x, int64_t{p.sources} * p.groups, p.ins, layout.ins);
    layout.dy =
        padded_groups<T>(device, call, p.dy, int64_t{p.rows} * p.groups, p.outs, layout.outs);
    launch_gradient(device, call, p, layout, choose_tiling<T>(layout));
  };
  if (!on_tensor_cores(p, {p.x, p.dy}, add_slots_kernel, run)) {
    kernel_gradient_directly(device, call, p);
  }
}

}  // namespace jaxops::sparse
