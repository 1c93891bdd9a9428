// Streams tiles from global memory through a ring of stages in shared memory.
//
// Every warp acquires and releases each tile in turn, so warps drift apart by at most a lap. The
// first team also fills the stages: on Hopper with the copy engine, and elsewhere with its threads.
#pragma once

#include "core/cuda/launch.cuh"
#include "core/mma/operand_tile.cuh"

namespace jaxops {

constexpr int kMaxStages = 8;

struct RingBarriers {
  uint64_t full[kMaxStages], empty[kMaxStages];
};

template <int bytes>
class TileRing {
  static constexpr int kToEmpty = offsetof(RingBarriers, empty);

 public:
  // The block must pass a barrier before it uses the ring.
  __device__ TileRing(SharedAddress tiles, int stages, RingBarriers& barriers)
      : tiles_(tiles), barriers_(shared_address(&barriers)), stages_(stages), warp_(warp_index()) {
    if (threadIdx.x >= stages) return;
    const SharedAddress own = barriers_ + threadIdx.x * sizeof(uint64_t);
    initialise(own + kToEmpty, blockDim.x / kWarpSize);
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    initialise(own, 1);
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#else
    initialise(own, kTeamThreads);
#endif
  }

  // Brings the tile that follows `ahead` others not yet acquired, which are fewer than the stages.
  __device__ void fill(const uint4* tile, int ahead) const {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    if (warp_ > 0) return;
#else
    if (warp_ >= kTeamWarps) return;
#endif
    TileRing later = *this;
    if ((later.stage_ += ahead) >= stages_) later.stage_ -= stages_, later.parity_ ^= 1;
    await(later.full() + kToEmpty, later.parity_ ^ 1);  // on the first lap, this passes at once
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
    for (int i = 0; i < bytes / sizeof(uint4); i += kTeamThreads) {
      copy_vector(later.stage() + (i + threadIdx.x) * sizeof(uint4), tile + threadIdx.x + i);
    }
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];"
                 :
                 : "r"(later.full())
                 : "memory");
#endif
  }

  __device__ SharedAddress acquire() {
    await(full(), parity_);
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
  __device__ static void initialise(SharedAddress barrier, int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" : : "r"(barrier), "r"(arrivals) : "memory");
  }

  __device__ static void await(SharedAddress barrier, unsigned parity) {
    asm volatile(
        "{.reg .pred p; again:"
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
        "mbarrier.try_wait.parity.shared.b64 p, [%0], %1;"
#else
        "mbarrier.test_wait.parity.shared.b64 p, [%0], %1;"
#endif
        "vote.sync.all.pred p, p, -1; @!p bra.uni again;}"
        :
        : "r"(barrier), "r"(parity)
        : "memory");
  }

  __device__ SharedAddress full() const { return barriers_ + stage_ * sizeof(uint64_t); }
  __device__ SharedAddress stage() const { return tiles_ + stage_ * bytes; }

  SharedAddress tiles_, barriers_;
  int stages_, warp_, stage_ = 0;
  unsigned parity_ = 0;
};

}  // namespace jaxops
