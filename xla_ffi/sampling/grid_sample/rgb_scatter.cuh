// The gradient of an RGB image on CUDA: d_x[tap] += weight * cotangent, for a point's four bilinear
// taps.
//
// L2 handles atomics sector by sector, and those of three channels fill little of one. But the
// points of a patch usually read a compact part of the image. So a block adds their terms in a
// *window* of the image in shared memory, and then adds the window to d_x in whole sectors.
#pragma once

#include "sampling/grid_sample/scheduler.cuh"

namespace jaxops::sampling {

class RgbScatter {
 public:
  using Rgb = Vector<float, 3>;

  // The whole block calls this, `place_window` and `flush_window`.
  __device__ RgbScatter(float* d_x, const Image<float, 2, uint32_t>& image)
      : d_x_(d_x), image_(image) {
    for (int i = threadIdx.x; i < kWindowRows * kRowFloats; i += kThreads) shared().window[i] = 0;
  }

  // Centres the window on the position of the patch's middle point, which is the middle lane of the
  // middle warp. A badly placed window costs time, but changes no term.
  __device__ void place_window(const Position<float, 2>& position) {
    if (threadIdx.x == kThreads / 2 + kWarpSize / 2) {
      // fmaxf also turns a NaN into 0.
      const auto pixel = [&](int a) {
        return int(fminf(fmaxf(position.at[a], 0), image_.axis[a].last));
      };
      shared().corner = {pixel(0) - kWindowColumns / 2 + 1, pixel(1) - kWindowRows / 2 + 1};
    }
    __syncthreads();
    corner_ = shared().corner;
  }

  // A whole warp calls this, with a point for each lane.
  template <typename Stencil>
  __device__ __forceinline__ void add(const Stencil& stencil, const Rgb& cotangent) const {
    unsigned taps = 0;  // a bit for each that is still to be added
#pragma unroll
    for (int tap = 0; tap < Stencil::kSize; ++tap) taps |= stencil.has(tap) << tap;
    const unsigned column = unsigned(stencil.first_index(0)) - corner_.x;
    const unsigned row = unsigned(stencil.first_index(1)) - corner_.y;
    if (column < kWindowColumns - 1 && row < kWindowRows - 1) {
      float* const first = shared().window + row * kRowFloats + column * 3;
#pragma unroll
      for (int tap = 0; tap < Stencil::kSize; ++tap) {
        if (!stencil.has(tap)) continue;
#pragma unroll
        for (int c = 0; c < 3; ++c) {
          atomicAdd(first + tap / 2 * kRowFloats + tap % 2 * 3 + c,
                    stencil.weight(tap) * cotangent.at[c]);
        }
      }
      taps = 0;
    }
    if (__any_sync(kFullWarpMask, taps)) add_directly(stencil, cotangent, taps);
  }

  // Adds the window to d_x, and clears it. Whatever of it lies outside the image is still 0.
  __device__ __forceinline__ void flush_window() const {
    __syncthreads();
    const uint32_t first = corner_.y * image_.stride[1] + corner_.x * 3u;
#pragma unroll
    for (int done = 0; done < kWindowRows * kRowFloats; done += kThreads) {
      const unsigned i = done + threadIdx.x;
      const Vector<float, 1> sum{shared().window[i]};
      shared().window[i] = 0;
      atomic_add_vector(d_x_ + (first + i / kRowFloats * image_.stride[1] + i % kRowFloats), sum,
                        sum.at[0] != 0);
    }
  }

 private:
  static constexpr int kRun = 6;  // the floats of two horizontally adjacent taps
  // A patch of 32 x 8 points, with a margin of five pixels.
  static constexpr int kRowFloats = 128, kWindowColumns = kRowFloats / 3, kWindowRows = 18;
  static_assert(kWindowRows * kRowFloats % kThreads == 0);

  struct Shared {
    float window[kWindowRows * kRowFloats];
    Vector<float, kRun> runs[kThreads / kWarpSize][2][kWarpSize];  // by warp, row of taps and lane
    int2 corner;
  };

  static __device__ Shared& shared() {
    __shared__ Shared shared;
    return shared;
  }

  // For the `taps`, a bit for each, of the points that miss the window. If each lane added its own
  // point, an instruction would touch 32 sectors. So the warp transposes its runs through shared
  // memory, and adjacent lanes add adjacent floats.
  template <typename Stencil>
  __device__ __forceinline__ void add_directly(const Stencil& stencil, const Rgb& cotangent,
                                               unsigned taps) const {
    const unsigned lane = threadIdx.x % kWarpSize;
    auto& runs = shared().runs[threadIdx.x / kWarpSize];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      Vector<float, kRun> run;
#pragma unroll
      for (int i = 0; i < kRun; ++i)
        run.at[i] = stencil.weight(2 * row + i / 3) * cotangent.at[i % 3];
      runs[row][lane] = run;
    }
    __syncwarp();
    // Five whole runs at a time, so that none is split between two instructions.
    constexpr int kAtOnce = kWarpSize / kRun;
    const unsigned i = lane % kRun;
#pragma unroll
    for (int first = 0; first < kWarpSize; first += kAtOnce) {
      const unsigned owner = first + lane / kRun;
      const uint32_t offset = __shfl_sync(kFullWarpMask, stencil.offset(0), owner) + i;
      const unsigned owners_taps = __shfl_sync(kFullWarpMask, taps, owner) >> (i / 3);
      if (lane >= kAtOnce * kRun || owner >= kWarpSize) continue;
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const Vector<float, 1> value{runs[row][owner].at[i]};
        atomic_add_vector(d_x_ + (offset + row * image_.stride[1]), value,
                          owners_taps >> 2 * row & 1);
      }
    }
    __syncwarp();
  }

  float* d_x_;
  const Image<float, 2, uint32_t>& image_;
  int2 corner_;  // the window's first pixel, which may lie outside the image
};

}  // namespace jaxops::sampling
