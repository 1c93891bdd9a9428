// A warp's part of a table, kept in shared memory, and the rows that it gathers by it.
#pragma once

#include "core/cuda/launch.cuh"
#include "core/mma/operand_tile.cuh"

namespace jaxops::sparse {

// A lane looks after each tap, and one more stands for those beyond the last.
constexpr int kMaxEntryTaps = kWarpSize - 1;

class Entries {
  static constexpr int kPitch = kWarpRows + 4;  // so that lanes store to different banks

 public:
  static constexpr int bytes(int taps) { return (taps + 1) * kPitch * sizeof(int); }

  __device__ Entries(char* memory, unsigned sources)
      : at_(reinterpret_cast<int*>(memory)), sources_(sources) {}

  // Starts copying `taps` columns of a table. Lanes below 16 name its rows, or -1.
  __device__ void request(const int* table, unsigned pitch, int taps, int row) const {
    const int lane = threadIdx.x % kWarpSize;
    __syncwarp();
    if (lane <= taps) {
#pragma unroll
      for (int r = 0; r < kWarpRows; r += 4) {
        *reinterpret_cast<int4*>(at_ + lane * kPitch + r) = {-1, -1, -1, -1};
      }
    }
    __syncwarp();
    const SharedAddress target = shared_address(at_ + lane % 8 * kPitch + lane / 8);
#pragma unroll
    for (int r = 0; r < kWarpRows; r += 4) {
      const int own = __shfl_sync(kWholeWarp, row, r + lane / 8);
      const int* const first = opaque(table + (own * pitch + lane % 8));
      const int left = own >= 0 ? taps - lane % 8 : 0;
#pragma unroll
      for (int tap = 0; tap < kWarpSize; tap += 8) {
        copy_word_if(target + (tap * kPitch + r) * sizeof(int), first + tap, tap < left);
      }
    }
  }

  // Waits for them, and returns a bit for each tap that any row has.
  __device__ unsigned receive(int taps) const {
    close_copies();
    await_copies<0>();
    __syncwarp();
    const int tap = min(int(threadIdx.x % kWarpSize), taps);
    const auto own = *reinterpret_cast<const Pack<unsigned, kWarpRows>*>(at_ + tap * kPitch);
    unsigned least = own.at[0];
#pragma unroll
    for (int r = 1; r < kWarpRows; ++r) least = min(least, own.at[r]);
    return __ballot_sync(kWholeWarp, least < sources_);
  }

  // Starts filling a tile. Each lane brings vector `lane % 8` of four rows, from the sources of its
  // tap, which may be the one beyond; `x` is where source 0 has that vector.
  __device__ void gather(SharedAddress tile, int tap, const uint4* x, unsigned row_bytes) const {
    const int lane = threadIdx.x % kWarpSize;
    const auto sources =
        *reinterpret_cast<const Pack<unsigned, 4>*>(at_ + tap * kPitch + lane / 8 * 4);
    const char* const origin = opaque(reinterpret_cast<const char*>(x));
    const SharedAddress first = tile + tile_vector(lane / 8 * 4, lane % 8) * sizeof(uint4);
#pragma unroll
    for (int r = 0; r < 4; ++r) {
      copy_vector(first ^ tile_vector(r, 0) * sizeof(uint4),
                  origin + uint64_t{sources.at[r]} * row_bytes, sources.at[r] < sources_);
    }
  }

 private:
  int* at_;
  unsigned sources_;
};

}  // namespace jaxops::sparse
