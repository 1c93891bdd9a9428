// Streams tiles from global memory through a ring of stages in shared memory.
//
// A block asks for kTilesAhead tiles. Then each warp, for each tile in turn, acquires it, asks for
// one more and releases it. On Hopper the copy engine fills the stages, and warps may drift apart
// by the stages to spare. Elsewhere all threads copy, and move in step.
#pragma once

#include <cuda_pipeline_primitives.h>

#include <cute/arch/copy_sm90_desc.hpp>
#include <cute/arch/copy_sm90_tma.hpp>

#include "common/launch.cuh"

namespace jaxops {

constexpr int kTilesAhead = 3, kMaxStages = 8;

constexpr int ring_stages(int architecture) { return kTilesAhead + (architecture >= 90 ? 3 : 1); }

struct RingBarriers {
  uint64_t full[kMaxStages], empty[kMaxStages];
};

template <int vectors>
class TileRing {
  // A place in the ring.
  struct Turn {
    int stage = 0, lap = 0;

    __device__ void advance(int stages) {
      if (++stage == stages) stage = 0, ++lap;
    }
  };

 public:
  // The block must pass a barrier before it uses the ring.
  __device__ TileRing(uint4* tiles, int stages, RingBarriers& barriers)
      : tiles_(tiles), stages_(stages), barriers_(barriers) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    if (threadIdx.x < stages) {
      cute::initialize_barrier(barriers.full[threadIdx.x], 1);
      cute::initialize_barrier(barriers.empty[threadIdx.x], blockDim.x / kWarpSize);
      asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    }
#endif
  }

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  // Whether this thread is one that must call `ask`.
  __device__ static bool asks() { return threadIdx.x == 0; }

  // Null stands for a tile past the last.
  __device__ void ask(const uint4* tile) {
    if (!tile) return;
    if (asked_.lap > 0) cute::wait_barrier(barriers_.empty[asked_.stage], (asked_.lap - 1) & 1);
    uint64_t& full = barriers_.full[asked_.stage];
    cute::set_barrier_transaction_bytes(full, vectors * sizeof(uint4));
    cute::SM90_BULK_COPY_G2S::copy(tile, &full, stage(asked_), vectors * sizeof(uint4));
    asked_.advance(stages_);
  }

  __device__ const uint4* acquire() {
    cute::wait_barrier(barriers_.full[used_.stage], used_.lap & 1);
    return stage(used_);
  }

  __device__ void release() {
    __syncwarp();
    if (threadIdx.x % kWarpSize == 0) cute::arrive_barrier(barriers_.empty[used_.stage]);
    used_.advance(stages_);
  }
#else
  __device__ static bool asks() { return true; }

  __device__ void ask(const uint4* tile) {
    if (tile) {
      for (int i = threadIdx.x; i < vectors; i += blockDim.x) {
        __pipeline_memcpy_async(stage(asked_) + i, tile + i, sizeof(uint4));
      }
      asked_.advance(stages_);
    }
    __pipeline_commit();
  }

  __device__ const uint4* acquire() {
    __pipeline_wait_prior(kTilesAhead - 1);
    __syncthreads();
    return stage(used_);
  }

  __device__ void release() { used_.advance(stages_); }
#endif

 private:
  __device__ uint4* stage(Turn turn) const { return tiles_ + turn.stage * vectors; }

  uint4* tiles_;
  int stages_;
  RingBarriers& barriers_;
  Turn asked_, used_;
};

}  // namespace jaxops
