// One step of the fused CRF on more than two classes, on CUDA. A block takes one tile.
//
// It first puts the weight and the vertex of every corner in shared memory, with a thread for each
// voxel. A lane group for each voxel then slices the tables through L1, and stores the row that the
// voxel must splat. Those rows are still in L1 for the splat, which is a segmented sum over the
// tile's sorted entries, with a lane group for each range of them.
#include "filtering/crf/fused/multiclass/math.h"
#include "filtering/permutohedral/sorted_chunk.cuh"

namespace jaxops::filtering {
namespace {

// Two blocks to a multiprocessor leave L1 room for their rows. The backward pass needs more
// registers, and so has fewer threads.
template <bool kBackward>
constexpr int kThreads = kBackward ? 384 : 512;
constexpr int kResidentBlocks = 2;

// Notes which voxel each place of the tile is, and prefetches what the main loop will read of it.
__device__ __forceinline__ void find_points(const StepParams& p, int64_t item, int* points) {
  const Batched& by_class = !p.is_backward           ? p.unary
                            : p.step == p.iterations ? p.result
                                                     : p.d_unary;
  JAXOPS_NO_UNROLL
  for (int place = threadIdx.x; place < kStepPoints; place += blockDim.x) {
    const int point = points[place] = point_at(p, blockIdx.x, place);
    if (point >= 0) prefetch(by_class.item<const float>(item) + point * p.classes);
    if (p.is_backward)
      prefetch(p.states.item<const float>(item) + (blockIdx.x * kStepPoints + place) * p.width);
  }
}

// A tile's sorted entries in one lattice.
template <int kCorners>
struct SortedEntries {
  static constexpr int kEntries = kCorners * kStepPoints, kChunks = kEntries / kChunk;
  const uint4* order;
  const uint16_t* starts;
  const int* vertices;

  __device__ SortedEntries(const Lattice& lattice, int64_t item, int tile)
      : order(lattice.order.item<const uint4>(item) + tile * kChunks),
        starts(lattice.starts.item<const uint16_t>(item) + tile * kChunks),
        vertices(lattice.vertices.item<const int>(item) + tile * kEntries) {}

  __device__ StoredChunk load(unsigned number) const {
    return {__ldg(order + number), __ldg(starts + number)};
  }

  // For the loads that follow, which would otherwise wait for DRAM one after another.
  __device__ void prefetch_all() const {
    constexpr int kLineChunks = 128 / sizeof(uint4), kVertexLines = 8;
    if (threadIdx.x < kChunks / kLineChunks) prefetch(order + threadIdx.x * kLineChunks);
    if (threadIdx.x < kVertexLines) prefetch(vertices + threadIdx.x * kWarpSize);
  }
};

// Gives each corner of the tile its weight, and `with_vertices` its vertex, by undoing the sort.
template <int kDims>
__device__ __forceinline__ void locate_corners(const Lattice& lattice,
                                               const Elevation<float>& elevation, int64_t item,
                                               bool with_vertices, Corner* corners) {
  const SortedEntries<kDims + 1> entries(lattice, item, blockIdx.x);
  entries.prefetch_all();
  const TileSimplices<kDims> simplices(lattice.cloud, elevation, item, blockIdx.x);
  JAXOPS_NO_UNROLL
  for (int place = threadIdx.x; place < kStepPoints; place += blockDim.x)
    simplices.weigh(place, corners);
  JAXOPS_NO_UNROLL
  for (int number = threadIdx.x; with_vertices && number < entries.kChunks; number += blockDim.x) {
    SortedChunk(entries.load(number), entries.kEntries)
        .for_each_vertex(entries.vertices,
                         [&](unsigned entry, int vertex) { corners[entry].vertex = vertex; });
  }
}

// targets[vertex] += weight * row, over the tile's entries in lattice l.
template <int kCorners>
__device__ __forceinline__ void splat(const StepParams& p, int l, int64_t item,
                                      const TileArrays& arrays, const Classes& classes,
                                      int lanes_log2, const Corner* corners) {
  constexpr unsigned kNoSegment = UINT32_MAX;
  const SortedEntries<kCorners> entries(p.lattices[l], item, blockIdx.x);
  const float* const rows = arrays.splatted(p, l);
  float* const targets = arrays.lattices[l].targets;
  const int size = max(arrays.lattices[l].size, 0);
  Pack sum = {};
  const auto flush = [&](unsigned segment) {
    const int vertex = __ldg(entries.vertices + segment);
    atomic_add_vector(classes.address(targets, vertex, 0), sum,
                      in_range(vertex, size) && !classes.is_spare());
    sum = {};
  };

  // The main loop, over this lane group's chunks. It loads each during the one before.
  const int each = ((entries.kChunks << lanes_log2) + blockDim.x - 1) / blockDim.x;
  const int first = (threadIdx.x >> lanes_log2) * each;
  const auto load = [&](int number) { return entries.load(min(number, entries.kChunks - 1)); };
  unsigned open_segment = kNoSegment;
  StoredChunk next = load(first);
  JAXOPS_NO_UNROLL
  for (int number = first; number < min(first + each, int{entries.kChunks}); ++number) {
    SortedChunk chunk(next, entries.kEntries);
    next = load(number + 1);
    // Half a chunk's rows are in flight at a time, as registers allow.
    constexpr int kInFlight = kChunk / 2;
    Pack own[kInFlight];
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
#pragma unroll
      for (int j = 0; j < kInFlight && i % kInFlight == 0; ++j)
        own[j] = classes.reload(rows, chunk.entry(i + j) % kStepPoints, 0);
      multiply_add(sum, corners[chunk.entry(i)].weight, own[i % kInFlight]);
      if (chunk.ends(i)) flush(chunk.segment++);
    }
    open_segment = chunk.ends(kChunk - 1) ? kNoSegment : chunk.segment;
  }

  // The warp's groups add up what they hold of one segment, in the first of them. A vertex that
  // millions of voxels share then takes few atomics, whose rounding would add up.
  const int lanes = 1 << lanes_log2, lane = threadIdx.x % kWarpSize;
  for (int step = lanes; step < kWarpSize; step *= 2) {
    const Pack later =
        pack_of([&](int c) { return __shfl_down_sync(kFullWarpMask, sum.at[c], step); });
    const unsigned later_segment = __shfl_down_sync(kFullWarpMask, open_segment, step);
    if (lane + step < kWarpSize && later_segment == open_segment) sum += later;
  }
  const unsigned earlier_segment = __shfl_up_sync(kFullWarpMask, open_segment, lanes);
  if (open_segment != kNoSegment && (lane < lanes || earlier_segment != open_segment))
    flush(open_segment);
}

// Adds a warp's sums for the gradient of one lattice's coefficients to the tile's.
__device__ __forceinline__ void add_coefficient_sums(const Classes& classes, int lanes, Pack own,
                                                     float* sums) {
  for (int step = lanes; step < kWarpSize; step *= 2)
    own += pack_of([&](int c) { return __shfl_xor_sync(kFullWarpMask, own.at[c], step); });
  if (threadIdx.x % kWarpSize >= lanes || classes.is_spare()) return;
#pragma unroll
  for (int c = 0; c < kPackClasses; ++c) atomicAdd(sums + classes.first_class(0) + c, own.at[c]);
}

// From the corners' d w to the gradients of one lattice's scales and colours.
template <int kDims>
__device__ __forceinline__ void add_feature_gradients(const StepParams& p, int l,
                                                      const Elevation<float>& elevation,
                                                      int64_t item, const Corner* corners,
                                                      float* d_scales) {
  const TileSimplices<kDims> simplices(p.lattices[l].cloud, elevation, item, blockIdx.x);
  typename TileSimplices<kDims>::Values own = {};
  JAXOPS_NO_UNROLL
  for (int place = threadIdx.x; place < kStepPoints; place += blockDim.x) {
    simplices.backward(place, corners, own, p.d_colour.contiguous_item<float>(item),
                       p.step == p.iterations);
  }
#pragma unroll
  for (int j = 0; j < kDims; ++j) {
    const float sum = lane_group_sum(own.at[j], kWarpSize);
    if (threadIdx.x % kWarpSize == 0) atomicAdd(d_scales + j, sum);
  }
}

template <int kAxes, int kColours, bool kBackward>
__global__ void __launch_bounds__(kThreads<kBackward>, kResidentBlocks)
    multiclass_kernel(const __grid_constant__ StepParams p,
                      const __grid_constant__ Elevation<float> elevation, const int lanes_log2) {
  constexpr int kDims = kAxes + kColours;
  constexpr CornerCounts kCounts{kDims + 1, kAxes + 1};
  __shared__ TileArrays arrays;
  __shared__ int points[kStepPoints];
  const int64_t item = grid_item();
  if (item >= p.lattices[0].cloud.items || p.skips(item)) return;
  Corner* const bilateral = dynamic_shared<Corner>();
  Corner* const gaussian = kCounts.first_of(1, bilateral);

  // The prologue.
  if (threadIdx.x == kThreads<kBackward> - 1) arrays = {p, item, int(blockIdx.x)};
  find_points(p, item, points);
  const bool slices = kBackward || p.step > 0;
  locate_corners<kDims>(p.lattices[0], elevation, item, slices, bilateral);
  locate_corners<kAxes>(p.lattices[1], elevation, item, slices, gaussian);
  __syncthreads();

  // The main loop, over the voxels.
  const Classes classes(p, 1 << lanes_log2);
  const MulticlassStep step(p, classes, arrays, bilateral, kCounts);
  [[maybe_unused]] Classes::Row d_coefficients[kLattices] = {};
  JAXOPS_NO_UNROLL
  for (int first = warp_index() * kWarpSize >> lanes_log2; first < kStepPoints && !p.is_repeat;
       first += kThreads<kBackward> >> lanes_log2) {
    const int place = first + (threadIdx.x % kWarpSize >> lanes_log2);
    if constexpr (kBackward) {
      step.backward(place, points[place], d_coefficients);
    } else {
      step.forward(place, points[place]);
    }
  }
  __syncthreads();

  // The epilogue.
  if constexpr (kBackward) {
#pragma unroll
    for (int l = 0; l < kLattices; ++l)
      add_coefficient_sums(classes, 1 << lanes_log2, d_coefficients[l].at[0],
                           arrays.sums + l * p.width);
    if (p.with_features) {
      float* const d_scales = arrays.sums + p.coefficient_count();
      add_feature_gradients<kDims>(p, 0, elevation, item, bilateral, d_scales);
      add_feature_gradients<kAxes>(p, 1, elevation, item, gaussian, d_scales + kDims);
    }
  }
  if (p.fields == 0) return;
  splat<kDims + 1>(p, 0, item, arrays, classes, lanes_log2, bilateral);
  splat<kAxes + 1>(p, 1, item, arrays, classes, lanes_log2, gaussian);
}

}  // namespace

void run_multiclass_step(const Device& device, const StepParams& p) {
  const Cloud& cloud = p.lattices[0].cloud;
  dispatch_axes_and_colours(p, [&](auto axes, auto colours) {
    constexpr int kAxes = decltype(axes)::value, kColours = decltype(colours)::value;
    launch(device,
           p.is_backward ? multiclass_kernel<kAxes, kColours, true>
                         : multiclass_kernel<kAxes, kColours, false>,
           item_grid(cloud.tiling.tiles, cloud.items),
           p.is_backward ? kThreads<true> : kThreads<false>,
           (p.lattices[0].entries + p.lattices[1].entries) * sizeof(Corner), p, Elevation<float>(),
           ceil_log2(p.width / kPackClasses));
  });
}

}  // namespace jaxops::filtering
