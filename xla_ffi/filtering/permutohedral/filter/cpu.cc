// The filter on the CPU. Every sum has a fixed order.
#include <numeric>

#include "core/parallel/for_each.h"
#include "filtering/permutohedral/filter/blur.h"
#include "filtering/permutohedral/filter/slice.h"
#include "filtering/permutohedral/sorted_tile_cpu.h"

namespace jaxops::filtering {
namespace {

constexpr int kVerticesPerTask = 1 << 14, kTilesPerTask = 4;

// Calls body(item, pack, begin, end, size) on ranges of the real vertices.
template <typename Body>
void over_vertices(const Device& device, const FilterParams& p, const Body& body) {
  int most = 0;
  for (int64_t item = 0; item < p.lattice.cloud.items; ++item)
    most = std::max(most, p.vertices_to_blur(item));
  for_each_range(device, p.lattice.cloud.items * p.packs, most, kVerticesPerTask,
                 [&](int64_t pack, int begin, int end) {
                   const int size = p.vertices_to_blur(pack / p.packs);
                   if (begin < size)
                     body(pack / p.packs, pack % p.packs, begin, std::min(end, size), size);
                 });
}

// Calls body(point, unscaled features, vertices) for the real points of a tile.
template <typename Real, typename D, typename Body>
void over_points(const Lattice& lattice, const Features<Real, D>& features, int64_t item,
                 int number, const Body& body) {
  int vertices[(D::kMax + 1) * kTilePoints<D>];
  std::fill_n(vertices, lattice.entries, kMasked);
  walk_tile(
      lattice, item, number, [&](int entry, int vertex) { vertices[entry] = vertex; }, [](int) {});
  const Tile<D> tile(lattice.cloud, number);
  for (int place = 0; place < kTilePoints<D>; ++place) {
    const Point point = tile.point(place);
    if (point.is_real) body(point, features.unscaled(tile, point), vertices + place);
  }
}

// A task owns some packs, or else some of the vertices, and goes through the tiles that have them.
template <typename Real, typename D, int kWidth>
void splat_part(const FilterParams& p, const Batched& values, const Batched& tables, int64_t item,
                int first_pack, int end_pack, const VertexRange& own) {
  using Row = Vector<Real, kWidth>;
  constexpr int kPoints = kTilePoints<D>;
  const Tiling& tiling = p.lattice.cloud.tiling;
  const Elevation<Real> elevation;
  const Features<Real, D> features(p.lattice.cloud, elevation, item);
  for (int tile = 0; tile < tiling.tiles; ++tile) {
    if (!own.meets(p.lattice, item, tile)) continue;

    Real weights[(D::kMax + 1) * kPoints];
    Point points[kPoints];
    const Tile<D> geometry(p.lattice.cloud, tile);
    for (int place = 0; place < kPoints; ++place) {
      const Point point = points[place] = geometry.point(place);
      typename Simplex<Real, D>::Corners corners;
      features.simplex(features.unscaled(geometry, point)).weigh(corners);
      for (int k = 0; k < features.dims.corners(); ++k) weights[k * kPoints + place] = corners[k];
    }
    for (int pack = first_pack; pack < end_pack; ++pack) {
      const Planes<Real, kWidth> planes(p, values, item);
      Row rows[kPoints], sum = {}, *const table = p.own_pack<Row>(tables, item, pack);
      for (int place = 0; place < kPoints; ++place) rows[place] = planes.load(points[place], pack);
      walk_tile(
          p.lattice, item, tile,
          [&](int entry, int) { multiply_add(sum, weights[entry], rows[entry % kPoints]); },
          [&](int vertex) {
            if (own.has(vertex)) multiply_add(table[vertex], 1, sum);
            sum = {};
          });
    }
  }
}

template <typename Real, typename D, int kWidth>
void slice_tile(const FilterParams& p, const Features<Real, D>& features, int64_t item, int tile) {
  const Slicer<Real, D, kWidth> slicer(p, features, item, {0, p.packs});
  over_points(p.lattice, features, item, tile,
              [&](const Point& point, const auto& unscaled, const int* vertices) {
                slicer.slice(point, unscaled, vertices);
              });
}

// Adds to `d_scales`.
template <typename Real, typename D, int kWidth>
void slice_tile_backward(const FilterParams& p, const Elevation<Real>& elevation, int64_t item,
                         int tile, double* d_scales) {
  const Cloud& cloud = p.lattice.cloud;
  const Features<Real, D> features(cloud, elevation, item);
  const Slicer<Real, D, kWidth> slicer(p, features, item, {0, p.packs});
  over_points(p.lattice, features, item, tile,
              [&](const Point& point, const auto& unscaled, const int* vertices) {
                const auto d_features = slicer.backward(point, unscaled, vertices, elevation);
                for (int j = 0; j < features.dims.count(); ++j) {
                  d_scales[j] += chained(d_features.at[j], features.centred(unscaled, j));
                  if (!p.d_colour || !cloud.is_colour(j)) continue;
                  Real& d_colour = p.d_colour.contiguous_item<Real>(
                      item)[point.index * cloud.colours + j - cloud.first_colour];
                  d_colour = (p.adds_to_colours ? d_colour : 0) +
                             chained(d_features.at[j], features.scale(j));
                }
              });
}

}  // namespace

void clear(const Device& device, const FilterParams& p, const Batched& table) {
  FilterParams all = p;
  all.min_vertices = 0, all.max_vertices = INT32_MAX;
  dispatch_row(p, [&](auto row) {
    over_vertices(device, all, [&](int64_t item, int pack, int begin, int end, int) {
      std::fill_n(p.own_pack<decltype(row)>(table, item, pack) + begin * p.row_vectors,
                  (end - begin) * p.row_vectors, row);
    });
  });
}

void blur(const Device& device, const FilterParams& p, BlurAxes axes, const Batched& from,
          const Batched& to) {
  dispatch_row(p, [&](auto row) {
    using Row = decltype(row);
    over_vertices(device, p, [&](int64_t item, int pack, int begin, int end, int size) {
      const Blur<Row> pass(p, axes, item, p.pack<Row>(from, item, pack), size);
      Row* const rows = p.own_pack<Row>(to, item, pack);
      for (int vertex = begin; vertex < end; ++vertex) {
        for (int vector = 0; vector < p.row_vectors; ++vector) pass(vertex, vector, rows);
      }
    });
  });
}

void splat(const Device& device, const FilterParams& p, const Batched& values,
           const Batched& table) {
  const int64_t items = p.lattice.cloud.items, threads = ceil_div(device.threads(), items);
  const int64_t pack_parts = std::min<int64_t>(threads, p.packs),
                vertex_parts = threads / pack_parts;
  dispatch_filter(p, [&](auto real, auto dims, auto width) {
    for_each_range(
        device, items, pack_parts * vertex_parts, 1, [&](int64_t item, int64_t part, int64_t) {
          const int64_t i = part % pack_parts;
          splat_part<decltype(real), decltype(dims), decltype(width)::value>(
              p, values, table, item, i * p.packs / pack_parts, (i + 1) * p.packs / pack_parts,
              {p.lattice, item, part / pack_parts, vertex_parts});
        });
  });
}

void slice(const Device& device, const FilterParams& p) {
  const Cloud& cloud = p.lattice.cloud;
  dispatch_filter(p, [&](auto real, auto dims, auto width) {
    using Real = decltype(real);
    using D = decltype(dims);
    const Elevation<Real> elevation;
    for_each_range(device, cloud.items, cloud.tiling.tiles, kTilesPerTask,
                   [&](int64_t item, int begin, int end) {
                     const Features<Real, D> features(cloud, elevation, item);
                     for (int tile = begin; tile < end; ++tile)
                       slice_tile<Real, D, decltype(width)::value>(p, features, item, tile);
                   });
  });
}

void slice_backward(const Device& device, const FilterParams& p) {
  const Cloud& cloud = p.lattice.cloud;
  const int64_t tiles_per_part = ceil_div(cloud.tiling.tiles, kScaleSumParts),
                parts = ceil_div(cloud.tiling.tiles, tiles_per_part);
  double* const sums = p.scale_sums;
  dispatch_filter(p, [&](auto real, auto dims, auto width) {
    using Real = decltype(real);
    const Elevation<Real> elevation;
    for_each_range(device, cloud.items, cloud.tiling.tiles, tiles_per_part,
                   [&](int64_t item, int begin, int end) {
                     double own[kMaxDims] = {};
                     for (int tile = begin; tile < end; ++tile) {
                       slice_tile_backward<Real, decltype(dims), decltype(width)::value>(
                           p, elevation, item, tile, own);
                     }
                     for (int j = 0; j < cloud.dims; ++j)
                       sums[(item * cloud.dims + j) * parts + begin / tiles_per_part] = own[j];
                   });
    for (int64_t i = 0; p.d_scales && i < cloud.items * cloud.dims; ++i) {
      p.d_scales.contiguous_item<Real>(0)[i] +=
          std::accumulate(sums + i * parts, sums + (i + 1) * parts, 0.0);
    }
  });
}

}  // namespace jaxops::filtering
