// Linear sum assignment on CUDA. A block takes a problem, with a thread for each target if it can.
//
// The steps of a search depend on each other, so the time is that of one step's latency: a load of
// the costs, and one block-wide minimum. The workspace is in shared memory if it fits.
#include "core/cuda/warp.cuh"
#include "geometry/assignment/math.h"

namespace jaxops::geometry {
namespace {

constexpr int kMaxThreads = 1024;

// A `Nearest` as three words that compare as it does, since a warp finds the least word in one
// instruction. Flipping the sign bit of a positive double, and all bits of a negative one, makes
// their order that of unsigned integers.
struct alignas(16) NearestKey {
  static constexpr uint64_t kSign = uint64_t{1} << 63;
  uint32_t high, low, code;

  NearestKey() = default;
  __device__ explicit NearestKey(const Nearest& nearest) : code(nearest.code) {
    const uint64_t bits = nearest.distance == 0 ? 0 : bit_cast<uint64_t>(nearest.distance);
    const uint64_t key = bits & kSign ? ~bits : bits | kSign;
    high = key >> 32, low = key;
  }
  __device__ Nearest decoded() const {
    const uint64_t key = uint64_t{high} << 32 | low;
    return {bit_cast<double>(key & kSign ? key & ~kSign : ~key), code};
  }
  __device__ NearestKey least_of_warp() const {
    NearestKey least;
    least.high = warp_min(high);
    least.low = warp_min(high == least.high ? low : UINT32_MAX);
    least.code = warp_min(high == least.high && low == least.low ? code : UINT32_MAX);
    return least;
  }
};

// The block has a power of two of threads.
class BlockThreads {
 public:
  __device__ int rank() const { return threadIdx.x; }
  __device__ int size() const { return blockDim.x; }
  __device__ bool owns(int target) const { return (target & (blockDim.x - 1)) == threadIdx.x; }
  __device__ void sync() const { __syncthreads(); }

  __device__ int sum(int own) const {
    __shared__ int total;
    if (threadIdx.x == 0) total = 0;
    __syncthreads();
    own = lane_group_sum(own, kWarpSize);
    if (threadIdx.x % kWarpSize == 0) atomicAdd(&total, own);
    __syncthreads();
    const int sum = total;
    __syncthreads();
    return sum;
  }

  // Two buffers take turns, so that one barrier is enough. Every warp repeats the second stage.
  __device__ Nearest least(const Nearest& own) {
    __shared__ NearestKey of_warps[2][kMaxThreads / kWarpSize];
    NearestKey* const keys = of_warps[turn_ ^= 1];
    const NearestKey key = NearestKey(own).least_of_warp();
    if (threadIdx.x % kWarpSize == 0) keys[threadIdx.x / kWarpSize] = key;
    __syncthreads();
    return keys[threadIdx.x & (blockDim.x / kWarpSize - 1)].least_of_warp().decoded();
  }

 private:
  int turn_ = 0;
};

template <typename T, bool kFitsShared>
__global__ void __launch_bounds__(kMaxThreads)
    assign_kernel(const __grid_constant__ AssignmentParams p) {
  const int64_t item = grid_item();
  if (item >= p.items) return;
  char* const memory =
      kFitsShared ? dynamic_shared<char>() : p.workspace + item * p.workspace_bytes();
  BlockThreads threads;
  AssignmentSolver<T, BlockThreads>(p, item, memory, threads).solve();
}

}  // namespace

void assign(const Device& device, const AssignmentParams& p) {
  constexpr int kStaticSharedBytes = 2048;  // at most
  const int threads =
      1 << ceil_log2(std::clamp(std::max(p.rows, p.columns), kWarpSize, kMaxThreads));
  const bool fits = p.workspace_bytes() + kStaticSharedBytes <= max_shared_bytes_per_block();
  dispatch_float(p.cost.dtype, [&](auto element) {
    using T = decltype(element);
    launch(device, fits ? assign_kernel<T, true> : assign_kernel<T, false>, item_grid(1, p.items),
           threads, fits ? p.workspace_bytes() : 0, p);
  });
}

}  // namespace jaxops::geometry
