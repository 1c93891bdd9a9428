// A warp's 16 rows of a neighbour map, kept in shared memory, and the gather of the A operand that
// they drive.
#pragma once

#include "core/cuda/launch.cuh"
#include "core/mma/operand_tile.cuh"

namespace jaxops::sparse {

// A lane looks after each tap. One more column, which is all -1, stands for the taps beyond the
// last.
constexpr int kMaxMapTaps = kWarpSize - 1;

class MapTile {
  static constexpr int kPitch = kWarpRows + 4;  // so that lanes store to different banks

 public:
  static constexpr int bytes(int taps) { return (taps + 1) * kPitch * sizeof(int); }

  __device__ MapTile(char* memory, unsigned sources)
      : at_(reinterpret_cast<int*>(memory)), sources_(sources) {}

  // Starts copying `taps` columns of the map, transposed. Lanes below 16 each name one `row`, or
  // -1.
  __device__ void start_load(const int* table, unsigned pitch, int taps, int row) const {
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
      const int own = __shfl_sync(kFullWarpMask, row, r + lane / 8);
      const int* const first = opaque(table + (own * pitch + lane % 8));
      const int left = own >= 0 ? taps - lane % 8 : 0;
#pragma unroll
      for (int tap = 0; tap < kWarpSize; tap += 8) {
        async_copy_word_if(target + (tap * kPitch + r) * sizeof(int), first + tap, tap < left);
      }
    }
  }

  // Waits for that copy, and returns a bit for each tap that any of the rows has.
  __device__ unsigned finish_load(int taps) const {
    commit_async_copies();
    wait_async_copies<0>();
    __syncwarp();
    const int tap = min(int(threadIdx.x % kWarpSize), taps);
    const auto own = sources_of<kWarpRows>(tap, 0);
    unsigned least = own.at[0];
#pragma unroll
    for (int r = 1; r < kWarpRows; ++r) least = min(least, own.at[r]);
    return __ballot_sync(kFullWarpMask, least < sources_);
  }

  // A tap's sources in N adjacent rows. One that is not below `sources` is absent.
  template <int N>
  __device__ Vector<unsigned, N> sources_of(int tap, int first_row) const {
    return *reinterpret_cast<const Vector<unsigned, N>*>(at_ + tap * kPitch + first_row);
  }

  // Starts filling the warp's tile of A. Each lane copies vector `lane % 8` of four rows, from the
  // sources of its own `tap`, or zeros where there is none. `x` points at that vector of source 0.
  __device__ void gather(SharedAddress tile, int tap, const uint4* x, unsigned row_bytes) const {
    const int lane = threadIdx.x % kWarpSize;
    const auto sources = sources_of<4>(tap, lane / 8 * 4);
    const char* const origin = opaque(reinterpret_cast<const char*>(x));
    const SharedAddress first = tile + swizzled_index(lane / 8 * 4, lane % 8) * sizeof(uint4);
#pragma unroll
    for (int r = 0; r < 4; ++r) {
      async_copy_vector(first ^ swizzled_index(r, 0) * sizeof(uint4),
                        origin + uint64_t{sources.at[r]} * row_bytes, sources.at[r] < sources_);
    }
  }

 private:
  int* at_;
  unsigned sources_;
};

}  // namespace jaxops::sparse
