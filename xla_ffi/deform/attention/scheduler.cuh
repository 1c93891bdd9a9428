// How the kernels that read `value` divide their rows among threads.
//
// A block takes one head and a run of queries, since neighbouring queries read the same pixels, and
// so share them in L1. Heads of half a cache line go in pairs, or they would all lie in the same
// banks. A group of lanes takes one row, with a vector of channels for each lane. The points go in
// *rounds*: each lane locates one, and passes it to its group through shared memory.
#pragma once

#include "core/cuda/bilinear_rows.cuh"
#include "core/cuda/warp.cuh"
#include "deform/attention/math.h"

namespace jaxops::deform {

constexpr int kAttentionThreads = 128;  // a decoder has few queries, and small blocks spread evenly
constexpr int kMinLanes = 4;            // of a group: the points whose loads are in flight together

struct RowSchedule {
  int lanes_log2, heads_log2;  // of a group, and of a block
  FastDivmod head_blocks;

  RowSchedule(const AttentionParams& p, int width)
      : lanes_log2(ceil_log2(std::clamp<int>(ceil_div(p.channels, width), kMinLanes, kWarpSize))),
        heads_log2(p.heads % 2 == 0 && int64_t{p.channels} * byte_width(p.value.dtype) <= 64),
        head_blocks(p.heads >> heads_log2) {}

  dim3 grid(const AttentionParams& p) const {
    const int queries = kAttentionThreads >> (lanes_log2 + heads_log2);
    return item_grid(ceil_div(p.queries, queries) * head_blocks.value(), p.items);
  }
};

struct OwnRow {
  int lanes, lane, head;
  int64_t row;
  bool is_real;

  __device__ OwnRow(const AttentionParams& p, const RowSchedule& schedule)
      : lanes(1 << schedule.lanes_log2),
        lane(threadIdx.x & (lanes - 1)),
        first_slot_(threadIdx.x - lane) {
    int run = blockIdx.x;
    // Adjacent lane groups take the two heads of a pair. heads_log2 is 0 or 1, and so is also the
    // mask that picks between them.
    head = schedule.head_blocks.divmod(run) << schedule.heads_log2 |
           (threadIdx.x >> schedule.lanes_log2 & schedule.heads_log2);
    const int64_t query = (int64_t{run} * kAttentionThreads + threadIdx.x) >>
                          (schedule.lanes_log2 + schedule.heads_log2);
    row = query * p.heads + head;
    is_real = query < p.queries;
  }

  // Where the point that a lane of this group located lies, in an array with a slot for each
  // thread. The swizzle makes a warp's groups read different banks.
  __device__ int slot(int of_lane) const {
    return first_slot_ + (of_lane ^ first_slot_ / 8 % kMinLanes);
  }

 private:
  int first_slot_;
};

}  // namespace jaxops::deform
