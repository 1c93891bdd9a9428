// A multi-stage pipeline that streams tiles from global to shared memory, synchronised by
// mbarriers.
//
// Every warp is a consumer: it acquires and releases each tile in order, so warps can drift apart
// by at most the number of stages. The first warpgroup is also the producer. On Hopper one of its
// threads issues a TMA bulk copy, and elsewhere all its threads use cp.async.
//
// Each stage has two barriers. `full` completes when its tile has arrived, and `empty` when all
// warps have released it. A barrier's phase parity flips each time the pipeline wraps round.
#pragma once

#include "core/cuda/mbarrier.cuh"
#include "core/mma/tensor_map.cuh"

namespace jaxops {

constexpr int kMaxStages = 8;

struct PipelineBarriers {
  uint64_t full[kMaxStages], empty[kMaxStages];
};

template <int bytes>
class TilePipeline {
  static constexpr int kToEmpty = offsetof(PipelineBarriers, empty);

 public:
  // The block must pass a barrier before it uses the pipeline.
  __device__ TilePipeline(SharedAddress tiles, int stages, PipelineBarriers& barriers)
      : tiles_(tiles), barriers_(shared_address(&barriers)), stages_(stages), warp_(warp_index()) {
    if (threadIdx.x >= stages) return;
    const SharedAddress own = barriers_ + threadIdx.x * sizeof(uint64_t);
    initialise_barrier(own + kToEmpty, blockDim.x / kWarpSize);
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    initialise_barrier(own, 1);
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#else
    initialise_barrier(own, kWarpgroupThreads);
#endif
  }

  // The producer's side. Waits for a stage to be free, and starts copying `tile` to it. That tile
  // comes after `ahead` others that are not yet acquired, which must be fewer than the stages.
  __device__ void fill(const uint4* tile, int ahead) const {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    if (warp_ > 0) return;
#else
    if (warp_ >= kWarpgroupWarps) return;
#endif
    const TilePipeline later = free_stage(ahead);
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    asm volatile(
        "{.reg .pred p; elect.sync _|p, -1; @p mbarrier.arrive.expect_tx.shared.b64 _, [%0], %3;"
        "@p cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%1], [%2], %3, "
        "[%0];}"
        :
        : "r"(later.full()), "r"(later.stage()), "l"(tile), "n"(bytes)
        : "memory");
#else
#pragma unroll
    for (int i = 0; i < bytes / sizeof(uint4); i += kWarpgroupThreads) {
      async_copy_vector(later.stage() + (i + threadIdx.x) * sizeof(uint4), tile + threadIdx.x + i);
    }
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];"
                 :
                 : "r"(later.full())
                 : "memory");
#endif
  }

  // The same for a box of a matrix, on Hopper alone.
  __device__ void fill(const CUtensorMap* map, const BoxCorner& corner, int ahead) const {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    if (warp_ > 0) return;
    const TilePipeline later = free_stage(ahead);
    asm volatile(
        "{.reg .pred p; elect.sync _|p, -1; @p mbarrier.arrive.expect_tx.shared.b64 _, [%0], %3;"
        "@p cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%1], "
        "[%2, {%4, %5, %6, %7}], [%0];}"
        :
        : "r"(later.full()), "r"(later.stage()), "l"(map), "n"(bytes), "r"(0), "r"(corner.row),
          "r"(corner.strip), "r"(corner.matrix)
        : "memory");
#endif
  }

  // The consumer's side. Waits for the next tile, and returns its address.
  __device__ SharedAddress acquire() {
    wait_for_phase(full(), parity_);
    return stage();
  }

  __device__ void release() {
    __syncwarp();
    asm volatile("{.reg .pred p; setp.eq.u32 p, %1, 0; @p mbarrier.arrive.shared.b64 _, [%0];}"
                 :
                 : "r"(full() + kToEmpty), "r"(threadIdx.x % kWarpSize)
                 : "memory");
    if (++stage_ == stages_) stage_ = 0, parity_ ^= 1;
  }

 private:
  // Waits until the stage `ahead` of this one is free, and returns the pipeline at that stage.
  __device__ TilePipeline free_stage(int ahead) const {
    TilePipeline later = *this;
    if ((later.stage_ += ahead) >= stages_) later.stage_ -= stages_, later.parity_ ^= 1;
    // This passes at once for a stage's first use.
    wait_for_phase(later.full() + kToEmpty, later.parity_ ^ 1);
    return later;
  }

  __device__ SharedAddress full() const { return barriers_ + stage_ * sizeof(uint64_t); }
  __device__ SharedAddress stage() const { return tiles_ + stage_ * bytes; }

  SharedAddress tiles_, barriers_;
  int stages_, warp_, stage_ = 0;
  unsigned parity_ = 0;
};

}  // namespace jaxops
