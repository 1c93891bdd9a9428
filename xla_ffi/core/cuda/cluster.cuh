// Thread-block clusters, which Hopper and later GPUs have. Here a cluster is all the blocks along x
// of a grid from `item_grid`, so a block's rank in it is blockIdx.x. One block is a cluster on any
// GPU.
#pragma once

#include "core/cuda/launch.cuh"
#include "core/cuda/mbarrier.cuh"

namespace jaxops {

constexpr int kMaxClusterBlocks = 8;  // the most that every such GPU allows

// The largest cluster of this kernel that the device can run.
template <typename Kernel>
int max_cluster_blocks(Kernel kernel, int threads) {
  if (attributes_of(kernel).ptxVersion < 90) return 1;
  cudaLaunchConfig_t config{dim3(kMaxClusterBlocks), dim3(threads)};
  int blocks;
  check_cuda(cudaOccupancyMaxPotentialClusterSize(&blocks, kernel, &config));
  return std::clamp(blocks, 1, kMaxClusterBlocks);
}

// As `launch`, for a kernel without dynamic shared memory.
template <typename... Parameters, typename... Arguments>
void launch_clusters(const Device& device, void (*kernel)(Parameters...), dim3 grid, int threads,
                     const Arguments&... arguments) {
  if (grid.x <= 1) return launch(device, kernel, grid, threads, 0, arguments...);
  cudaLaunchAttribute cluster{cudaLaunchAttributeClusterDimension};
  cluster.val.clusterDim = {grid.x, 1, 1};
  const cudaLaunchConfig_t config{grid, dim3(threads), 0, device.stream, &cluster, 1};
  cudaLaunchKernelEx(&config, kernel, arguments...);
  check_launch(reinterpret_cast<const void*>(kernel));
}

// In each round, every block of a cluster sends all the others a message of 16 bytes.
//
// The messages go straight into the receivers' shared memory, where an mbarrier counts their bytes.
// A cluster-wide barrier would also wait for the blocks' global stores, and empty their L1. Two
// buffers take turns, so the block must pass a barrier of its own between two rounds.
//
// It must be `__shared__`. All threads of all blocks make each call, in a cluster of two or more.
class ClusterExchange {
 public:
#if __CUDA_ARCH__ >= 900
  __device__ void open() {
    if (threadIdx.x < 2) initialise_barrier(address(arrived_ + threadIdx.x), 1);
    synchronise();
  }

  // Sends the `own` of the block's first threads, and returns all blocks' messages, by rank.
  __device__ __forceinline__ const uint4* exchange(const uint4& own, unsigned round) {
    const uint32_t barrier = address(arrived_ + round % 2);
    if (threadIdx.x == 0) {
      asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;"
                   :
                   : "r"(barrier), "r"(gridDim.x * unsigned{sizeof(uint4)})
                   : "memory");
    }
    if (threadIdx.x < gridDim.x) {
      asm volatile(
          "{.reg .u32 place, barrier; mapa.shared::cluster.u32 place, %0, %2;"
          "mapa.shared::cluster.u32 barrier, %1, %2;"
          "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [place], {%3, %4, %5, %6}, "
          "[barrier];}"
          :
          : "r"(address(&messages_[round % 2][blockIdx.x])), "r"(barrier), "r"(threadIdx.x),
            "r"(own.x), "r"(own.y), "r"(own.z), "r"(own.w)
          : "memory");
    }
    __syncwarp();
    wait_for_phase(barrier, round / 2 % 2);
    return messages_[round % 2];
  }

  // No block may exit while its messages are on their way.
  __device__ void close() const { synchronise(); }

 private:
  __device__ static uint32_t address(const void* shared) {
    return __cvta_generic_to_shared(shared);
  }
  __device__ static void synchronise() {
    asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
  }

  uint64_t arrived_[2];
#else
  __device__ void open() {}
  __device__ const uint4* exchange(const uint4&, unsigned) { return messages_[0]; }
  __device__ void close() const {}

 private:
#endif
  uint4 messages_[2][kMaxClusterBlocks];
};

}  // namespace jaxops
