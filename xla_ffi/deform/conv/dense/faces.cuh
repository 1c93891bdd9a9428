// Lets the forward implicit GEMM serve images and volumes alike.
//
// It sees a volume as one tall image, with the planes one below another. A trilinear sample is then
// the sum of two bilinear ones, on the *faces* of its cell in two adjacent planes. The tap of an
// image has one face.
#pragma once

#include "deform/conv/dense/gemm.cuh"
#include "deform/conv/volume/math.h"

namespace jaxops::deform {

template <typename Params>
struct Faces;

template <>
struct Faces<ConvParams> {
  static constexpr int kCount = 1;

  static ConvParams as_image(const ConvParams& p) { return p; }
  // The output pixel that a row of the GEMM stands for.
  static __device__ Pixel place(const ConvParams& p, unsigned row) {
    return pixel_in_strips(p, row);
  }

  // Calls body(record), where record(tap, faces) stores a tap's faces, kGemmRows records apart.
  template <typename V, typename Body>
  static __device__ __forceinline__ void with_recorder(const ConvParams& p, int64_t item,
                                                       int channel, const Pixel& own,
                                                       const Body& body) {
    with_dense_locator<V>(p, {p, item, channel}, [&](auto locate) {
      body([&](int index, CellRecord<V>* faces) {
        const Tap<float> tap = locate(own.row, own.col, index);
        *faces = CellRecord<V>::of(tap.image, p.cols.size, tap.mask);
      });
    });
  }
};

template <>
struct Faces<VolumeParams> {
  static constexpr int kCount = 2;

  static ConvParams as_image(const VolumeParams& p) {
    ConvParams image = p;
    for (int Axis::* size : {&Axis::size, &Axis::out_size}) {
      image.rows.*size = bounded("the rows of all planes", int64_t{p.planes.*size} * p.rows.*size,
                                 0, kMaxCoordinate - 1);
    }
    return image;
  }

  static __device__ Voxel place(const VolumeParams& p, unsigned row) {
    const unsigned plane_pixels = p.rows.out_size * p.cols.out_size;
    const Pixel in_plane = pixel_in_strips(p, row % plane_pixels);
    return {int(row / plane_pixels), in_plane.row, in_plane.col};
  }

  template <typename V, typename Body>
  static __device__ __forceinline__ void with_recorder(const VolumeParams& p, int64_t item,
                                                       int channel, const Voxel& own,
                                                       const Body& body) {
    const VolumeTapLocator taps(p, item, channel);
    body([&](int index, CellRecord<V>* faces) {
      const VolumeTap<float> tap = taps.locate<float>(own, index);
      const auto& axes = tap.image.trilinear.axes;
#pragma unroll
      for (int face = 0; face < kCount; ++face) {
        const unsigned inside = tap.image.inside >> 4 * face & 15;
        const int row = inside ? (tap.image.plane + face) * p.rows.size + tap.image.row : 0;
        faces[face * kGemmRows] =
            CellRecord<V>::of({row, tap.image.col, inside, axes[1].t, axes[0].t}, p.cols.size,
                              tap.mask * (face ? axes[2].t : 1 - axes[2].t));
      }
    });
  }
};

}  // namespace jaxops::deform
