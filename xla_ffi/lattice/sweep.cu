// A sweep on CUDA. A block takes one tile after another, with the tile's vertices in shared memory.
//
// Shared memory has atomics for integers alone, so a tile is summed in fixed point, with 22 bits
// for its largest term. Each sum has several copies, since lanes that meet at one would take turns.
// A tile with too many vertices, and a term that is not finite, go straight to global memory.
#include "lattice/sweeping.h"
#include "lattice/tile.cuh"

namespace jaxops::lattice {
namespace {

constexpr int kTurns = kSweepPoints / kTileThreads;
constexpr float kLargestTerm = 4e6;  // under 2^22, so that the sum of a tile is an int
constexpr int kLeastCopiesLog2 = 2, kMostCopiesLog2 = 5;

template <int kRoom, bool kBackward>
struct Room {
  SweptRow<kBackward> rows[kRoom];
  alignas(uint4) unsigned sums[kRoom
                               << kLeastCopiesLog2];  // by field, segment and copy; 0 between tiles
  int vertices[kRoom];
  int largest[2];  // backward, the bits of each field's largest finite term; 0 between tiles
};

template <int kCorners, int kRoom, bool kBackward>
class Stage {
 public:
  using Row = SweptRow<kBackward>;

  __device__ Stage(const Sweep& p, const ItemLattice& lattice, Room<kRoom, kBackward>& room,
                   int tile)
      : p_(p),
        lattice_(lattice),
        room_(room),
        tile_(tile),
        order_(opaque(lattice.order + unsigned(tile * kCorners * kSweepPoints))),
        count_(lattice.segments(tile)) {
    constexpr int kWantedSumsLog2 =
        10;  // beyond which adding up the copies costs more than it saves
    const int sums = count_ * p.fields;
    copies_log2_ = sums > kRoom ? 0
                                : min(max(kWantedSumsLog2 - 32 + __clz(sums - 1), kLeastCopiesLog2),
                                      kMostCopiesLog2);
    JAXOPS_ROLLED
    for (int i = threadIdx.x; is_staged() && i < count_; i += kTileThreads)
      room.rows[i] = lattice.row<kBackward>(p, p.step, room.vertices[i] = lattice.vertex(tile, i));
  }

  // Starts bringing a tile's entries and its first vertices to L2.
  static __device__ void expect(const ItemLattice& lattice, int tile) {
    constexpr int kLineBytes = 128,
                  kLines = kCorners * kSweepPoints * sizeof(uint16_t) / kLineBytes;
    const unsigned first = tile * kCorners * kSweepPoints;
    if (threadIdx.x < kLines)
      prefetch(lattice.order + first + threadIdx.x * (kLineBytes / sizeof(uint16_t)));
    if (threadIdx.x < kRoom / 64)
      prefetch(lattice.vertices + first + threadIdx.x * (kLineBytes / sizeof(int)));
  }

  __device__ void segments(unsigned place, unsigned* segments) const {
#pragma unroll
    for (int k = 0; k < kCorners; ++k)
      segments[k] = min(unsigned{__ldg(order_ + place + k * kSweepPoints)}, count_ - 1);
  }

  __device__ void read(const unsigned* segments, Row* rows) const {
    if (__builtin_expect(is_staged(), true)) {
#pragma unroll
      for (int k = 0; k < kCorners; ++k) rows[k] = room_.rows[segments[k]];
    } else {
#pragma unroll
      for (int k = 0; k < kCorners; ++k)
        rows[k] = lattice_.row<kBackward>(p_, p_.step, lattice_.vertex(tile_, segments[k]));
    }
  }

  __device__ void add(const unsigned* segments, const float* weights, const Fields& fields) const {
    add(0, segments, weights, fields.at[0]);
    if (p_.fields > 1) add(1, segments, weights, fields.at[1]);
  }

  // Backward, terms have no bound. All report theirs, and after a barrier all take the scales.
  __device__ void report(const Fields& largest) const {
#pragma unroll
    for (int field = 0; field < 2; ++field)
      atomicMax(room_.largest + field, __float_as_int(largest.at[field]));
  }
  __device__ void take_scales() {
#pragma unroll
    for (int field = 0; field < 2; ++field)
      scales_[field] =
          kLargestTerm * reciprocal(fmaxf(__int_as_float(room_.largest[field]) / 4, 1e-31f)) / 4;
  }

  // Adds the tile's sums to its vertices.
  __device__ void flush() const {
    if (kBackward && threadIdx.x < 2) room_.largest[threadIdx.x] = 0;
    if (copies_log2_ == 0) return;
    const int lanes_log2 = copies_log2_ - kLeastCopiesLog2,
              vectors = count_ * p_.fields << lanes_log2;
    JAXOPS_ROLLED
    for (int first = warp_index() * kWarpSize; first < vectors; first += kTileThreads) {
      const int i = first + threadIdx.x % kWarpSize;
      uint4& stored = reinterpret_cast<uint4*>(room_.sums)[i];
      const int sum = team_sum(stored.x + stored.y + stored.z + stored.w, 1 << lanes_log2);
      stored = {};
      if (sum == 0 || i % (1 << lanes_log2) != 0) continue;
      const int field = i >> lanes_log2 >= count_,
                vertex = room_.vertices[(i >> lanes_log2) - field * count_];
      if (vertex >= 0) add_globally(field, vertex, sum / (field ? scales_[1] : scales_[0]));
    }
  }

 private:
  __device__ bool is_staged() const { return count_ <= kRoom; }

  __device__ void add_globally(int field, int vertex, float term) const {
    atomic_add_pack(lattice_.target(field, vertex), Pack<float, 1>{term});
  }

  __device__ void add(int field, const unsigned* segments, const float* weights,
                      float value) const {
    if (__builtin_expect(copies_log2_ > 0 && is_finite(value), true)) {
      constexpr float kRounder = 0x1.8p23f;  // adding it leaves a whole number in the lowest bits
      const unsigned copies = 1 << copies_log2_, bytes = copies * sizeof(unsigned);
      char* const own =
          reinterpret_cast<char*>(room_.sums + threadIdx.x % copies) + field * count_ * bytes;
      value *= scales_[field];
#pragma unroll
      for (int k = 0; k < kCorners; ++k) {
        atomicAdd(reinterpret_cast<unsigned*>(own + segments[k] * bytes),
                  __float_as_uint(fmaf(weights[k], value, kRounder)) - __float_as_uint(kRounder));
      }
    } else {
#pragma unroll
      for (int k = 0; k < kCorners; ++k) {
        const int vertex = lattice_.vertex(tile_, segments[k]);
        if (vertex >= 0) add_globally(field, vertex, weights[k] * value);
      }
    }
  }

  const Sweep& p_;
  const ItemLattice& lattice_;
  Room<kRoom, kBackward>& room_;
  const int tile_;
  const uint16_t* const order_;
  const unsigned count_;
  int copies_log2_;  // 0 if the sums do not fit
  float scales_[2] = {kLargestTerm, kLargestTerm};
};

constexpr int kBilateralRoom = 512, kGaussianRoom = 256;

template <int kAxes, int kColours, bool kBackward>
__global__ void __launch_bounds__(kTileThreads, kBackward ? 4 : 7)
    sweep_kernel(const __grid_constant__ Sweep p,
                 const __grid_constant__ Stretches<float> stretches) {
  using Work = Sweeper<kAxes, kColours, kBackward>;
  using Bilateral = Stage<kAxes + kColours + 1, kBilateralRoom, kBackward>;
  using Gaussian = Stage<kAxes + 1, kGaussianRoom, kBackward>;
  __shared__ ItemScene scene;
  __shared__ struct {
    Room<kBilateralRoom, kBackward> bilateral;
    Room<kGaussianRoom, kBackward> gaussian;
  } rooms;
  const int64_t item = grid_item();
  const Cloud& cloud = p.lattices[0].cloud;
  if (item >= cloud.items) return;
  if (threadIdx.x == 0) scene = {p, item};
  JAXOPS_ROLLED
  for (int i = threadIdx.x; i < sizeof(rooms) / sizeof(uint4); i += kTileThreads)
    reinterpret_cast<uint4*>(&rooms)[i] = {};

  typename Work::Sums sums = {};
  JAXOPS_ROLLED
  for (int tile = blockIdx.x; tile < cloud.tiling.tiles; tile += gridDim.x) {
    __syncthreads();
    Bilateral::expect(scene.lattices[0], tile);
    Gaussian::expect(scene.lattices[1], tile);
    const Work work(p, stretches, scene, tile);
    work.expect(threadIdx.x * kTurns);
    struct {
      Bilateral bilateral;
      Gaussian gaussian;
    } stages{{p, scene.lattices[0], rooms.bilateral, tile},
             {p, scene.lattices[1], rooms.gaussian, tile}};
    __syncthreads();

    if constexpr (kBackward) {
      __shared__ typename Work::Splats pending[kSweepPoints];
      typename Work::Splats largest = {};
      JAXOPS_ROLLED
      for (unsigned place = threadIdx.x; place < kSweepPoints; place += kTileThreads) {
        const auto splats = pending[place] = work.backward(stages, place, sums);
#pragma unroll
        for (int i = 0; i < 2 * kLattices; ++i) {
          const float term = splats.at[i / 2].at[i % 2];
          if (is_finite(term))
            largest.at[i / 2].at[i % 2] = fmaxf(largest.at[i / 2].at[i % 2], fabsf(term));
        }
      }
      if (p.fields == 0) continue;
      stages.bilateral.report(largest.at[0]);
      stages.gaussian.report(largest.at[1]);
      __syncthreads();
      stages.bilateral.take_scales();
      stages.gaussian.take_scales();
      JAXOPS_ROLLED
      for (unsigned place = threadIdx.x; place < kSweepPoints; place += kTileThreads)
        work.splat(stages, place, pending[place]);
    } else {
      JAXOPS_ROLLED
      for (unsigned place = threadIdx.x; place < kSweepPoints; place += kTileThreads)
        work.forward(stages, place);
      if (p.fields == 0) continue;
    }
    __syncthreads();
    stages.bilateral.flush();
    stages.gaussian.flush();
  }
  if constexpr (kBackward) {
    const float sum = block_sums<kTileThreads>(sums);
    if (threadIdx.x < Work::kTerms)
      p.sums.own_item<float>(item)[blockIdx.x * Work::kTerms + threadIdx.x] += sum;
  }
}

}  // namespace

void sweep(const Device& device, const Sweep& p) {
  const Cloud& cloud = p.lattices[0].cloud;
  dispatch_scene(p, [&](auto axes, auto colours) {
    constexpr int kAxes = decltype(axes)::value, kColours = decltype(colours)::value;
    const auto kernel =
        p.is_backward ? sweep_kernel<kAxes, kColours, true> : sweep_kernel<kAxes, kColours, false>;
    const int64_t room = std::max<int64_t>(resident_blocks(kernel, kTileThreads) / cloud.items, 1);
    const int64_t blocks =
        std::min<int64_t>({room, cloud.tiling.tiles, p.is_backward ? p.parts : room});
    launch(device, kernel, item_grid(blocks, cloud.items), kTileThreads, 0, p, Stretches<float>());
  });
}

}  // namespace jaxops::lattice
