// The points of a lattice: how they are cut into tiles, and their features.
//
// A feature is either a point's index along an axis of the image, which is never stored, or a
// *colour*, which is any feature that is read from memory.
#pragma once

#include "core/ffi/batched.h"
#include "core/vector.h"
#include "filtering/permutohedral/simplex.h"

#ifdef __CUDACC__
#include "core/cuda/vector_access.cuh"
#endif

namespace jaxops::filtering {

// Up to this many float32 features, kernels are compiled for their number, and tiles have 512
// points. Otherwise tiles are smaller, so that their entries still fit in shared memory.
constexpr int kMaxKnownDims = 6;
template <typename D>
constexpr int kTilePoints = D::kIsKnown ? 512 : 128;

// The sentinels that stand in for the vertices of a point that is not in the lattice. A point that
// is kTooFar has a feature beyond kMaxFeature, and is treated as having no neighbours.
enum Sentinel : int { kMasked = -1, kTooFar = -2, kNotFinite = -3 };

// A point's *place* is its index within its tile. Along one axis, the point's coordinate is its
// tile's origin plus some bits of its place.
struct PlaceBits {
  unsigned shift, mask;

  JAXOPS_HD unsigned index(unsigned origin, unsigned place) const {
    return origin | (place >> shift & mask);
  }
};

// The points form a box, which is cut into tiles whose sides are powers of two.
struct Tiling {
  unsigned extent[3];
  PlaceBits bits[3];
  FastDivmod along[3];  // how many tiles
  int points, tiles;
};

// Feature j is (v - origin j) * scale j, where v is a point's index along an axis or a colour.
struct Cloud {
  int64_t items;
  Tiling tiling;
  int dims, colours, first_colour;  // the colours are adjacent features
  int axis[kMaxDims];               // or -1 for a colour
  PlaceBits bits[kMaxDims];
  Batched colour;   // (points, colours), or absent
  Batched scales;   // (dims)
  Batched origins;  // (dims), or absent for zeros

  JAXOPS_HD bool is_colour(int j) const { return axis[j] < 0; }
};

struct Point {
  unsigned place, index;  // in its tile, and in its item
  bool is_real;           // if not, it pads the tile, and has index 0
};

template <typename D>
class Tile {
 public:
  JAXOPS_HD Tile(const Cloud& cloud, int number) : tiling_(cloud.tiling) {
    origin_[2] = tiling_.along[2].divmod(number) * (tiling_.bits[2].mask + 1);
    origin_[1] = tiling_.along[1].divmod(number) * (tiling_.bits[1].mask + 1);
    origin_[0] = number * (tiling_.bits[0].mask + 1);
    JAXOPS_UNROLL_ON_GPU
    for (int j = 0; j < D{cloud.dims}.count(); ++j) {
      feature_origin[j] = cloud.axis[j] == 0   ? origin_[0]
                          : cloud.axis[j] == 1 ? origin_[1]
                                               : origin_[2];
    }
  }

  JAXOPS_HD unsigned along(int axis, unsigned place) const {
    return tiling_.bits[axis].index(origin_[axis], place);
  }

  JAXOPS_HD Point point(unsigned place) const {
    unsigned index = 0;
    bool is_real = true;
    JAXOPS_UNROLL
    for (int a = 0; a < 3; ++a) {
      index = index * tiling_.extent[a] + along(a, place);
      is_real &= along(a, place) < tiling_.extent[a];
    }
    return {place, is_real ? index : 0, is_real};
  }

  unsigned feature_origin[D::kMax];

 private:
  const Tiling& tiling_;
  unsigned origin_[3];
};

// One item's features.
template <typename Number, typename D>
class Features {
 public:
  using Real = Number;
  using Values = Array<Real, D::kMax>;

  JAXOPS_HD Features(const Cloud& cloud, const Elevation<Real>& elevation, int64_t item)
      : dims{cloud.dims},
        cloud_(cloud),
        elevation_(elevation),
        colour_(opaque(cloud.colour.item<const Real>(item))) {
    const Real* const scales = cloud.scales.item<const Real>(item);
    const Real* const origins = cloud.origins.item<const Real>(item);
    JAXOPS_UNROLL_ON_GPU
    for (int j = 0; j < dims.count(); ++j) {
      scales_.at[j] = scales[j];
      origins_.at[j] = origins ? origins[j] : 0;
    }
  }

  JAXOPS_HD Values unscaled(const Tile<D>& tile, const Point& point) const {
    // There are fewer colours than entries, so 32 bits are enough.
    const int first = point.index * cloud_.colours - cloud_.first_colour;
    Values values;
    JAXOPS_UNROLL_ON_GPU
    for (int j = 0; j < dims.count(); ++j) {
      values.at[j] = cloud_.bits[j].index(tile.feature_origin[j], point.place);
#ifdef __CUDA_ARCH__
      load_if(values.at[j], colour_ + first + j, cloud_.is_colour(j));
#else
      if (cloud_.is_colour(j)) values.at[j] = colour_[first + j];
#endif
    }
    return values;
  }

  JAXOPS_HD Real scale(int j) const { return scales_.at[j]; }

  // Apart from `unscaled`, so that a GPU thread need not wait there for its loads.
  JAXOPS_HD Real centred(const Values& values, int j) const {
    return values.at[j] - origins_.at[j];
  }

  JAXOPS_HD Simplex<Real, D> simplex(Values values) const {
    JAXOPS_UNROLL_ON_GPU
    for (int j = 0; j < dims.count(); ++j) values.at[j] = centred(values, j) * scale(j);
    return {values.at, elevation_, dims};
  }

  JAXOPS_HD Simplex<Real, D> ranked_simplex(const Values& values) const {
    Simplex<Real, D> ranked = simplex(values);
    ranked.rank();
    return ranked;
  }

  // Returns 0 for a point that may join the lattice, and otherwise its sentinel.
  JAXOPS_HD int sentinel(const Values& values) const {
    bool near = true;
    Real zero = 0;  // or NaN
    JAXOPS_UNROLL_ON_GPU
    for (int j = 0; j < dims.count(); ++j) {
      const Real feature = centred(values, j) * scale(j);
      near &= std::abs(feature) <= Real{kMaxFeature};
      zero += 0 * feature;
    }
    return near ? 0 : zero == 0 ? kTooFar : kNotFinite;
  }

  // The entries of a tile. An entry's number is corner * kTilePoints + the point's place.
  JAXOPS_HD int entries() const { return dims.corners() * kTilePoints<D>; }

  JAXOPS_HD Key<D> key(const Tile<D>& tile, unsigned entry) const {
    return ranked_simplex(unscaled(tile, tile.point(entry % kTilePoints<D>)))
        .key(entry / kTilePoints<D>);
  }

  // For an entry numbered through all tiles.
  JAXOPS_HD Key<D> key(unsigned entry) const {
    return key({cloud_, int(entry / entries())}, entry % entries());
  }

  const D dims;

 private:
  const Cloud& cloud_;
  const Elevation<Real>& elevation_;
  const Real* colour_;
  Values scales_, origins_;
};

// Calls body(real, dims).
template <typename Body>
void dispatch_cloud(const Cloud& cloud, Body&& body) {
  if (cloud.scales.dtype == DType::kFloat64) return body(double{}, Dims<0>{cloud.dims});
  switch (cloud.dims) {
    case 1:
      return body(float{}, Dims<1>{});
    case 2:
      return body(float{}, Dims<2>{});
    case 3:
      return body(float{}, Dims<3>{});
    case 4:
      return body(float{}, Dims<4>{});
    case 5:
      return body(float{}, Dims<5>{});
    case 6:
      return body(float{}, Dims<6>{});
    default:
      return body(float{}, Dims<0>{cloud.dims});
  }
}

}  // namespace jaxops::filtering
