// One step of the fused CRF on more than two classes, on the CPU. The voxels are updated in
// parallel over tiles, and then splatted in parallel over ranges of vertices. So every sum has a
// fixed order.
#include "core/parallel/for_each.h"
#include "filtering/crf/fused/multiclass/math.h"
#include "filtering/permutohedral/sorted_tile_cpu.h"

namespace jaxops::filtering {
namespace {

// Calls body(the tile's TileSimplices).
template <typename Body>
void with_simplices(const Lattice& lattice, int64_t item, int tile, const Body& body) {
  static const Elevation<float> elevation;
  dispatch_cloud(lattice.cloud, [&](auto real, auto dims) {
    using D = decltype(dims);
    if constexpr (std::is_same_v<decltype(real), float> && D::kIsKnown)
      body(TileSimplices<D::kMax>(lattice.cloud, elevation, item, tile));
  });
}

JAXOPS_OUT_OF_LINE void weigh_corners(const Lattice& lattice, int64_t item, int tile,
                                      Corner* corners) {
  with_widest_simd([&] {
    with_simplices(lattice, item, tile, [&](const auto& simplices) {
      for (int place = 0; place < kStepPoints; ++place) simplices.weigh(place, corners);
    });
  });
}

void find_vertices(const Lattice& lattice, int64_t item, int tile, Corner* corners) {
  for (int entry = 0; entry < lattice.entries; ++entry) corners[entry].vertex = kMasked;
  walk_tile(
      lattice, item, tile, [&](int entry, int vertex) { corners[entry].vertex = vertex; },
      [](int) {});
}

JAXOPS_OUT_OF_LINE void add_feature_gradients(const StepParams& p, int l, int64_t item, int tile,
                                              const Corner* corners, float* d_scales) {
  with_widest_simd([&] {
    with_simplices(p.lattices[l], item, tile, [&](const auto& simplices) {
      typename std::decay_t<decltype(simplices)>::Values sums = {};
      for (int place = 0; place < kStepPoints; ++place) {
        simplices.backward(place, corners, sums, p.d_colour.contiguous_item<float>(item),
                           p.step == p.iterations);
      }
      for (const float sum : sums.at) *d_scales++ += sum;
    });
  });
}

void update_tile(const StepParams& p, int64_t item, int tile) {
  const CornerCounts counts{p.lattices[0].cloud.dims + 1, p.lattices[1].cloud.dims + 1};
  Corner corners[(kMaxCorners + kMaxGaussianCorners) * kStepPoints];
  for (int l = 0; l < kLattices && (p.is_backward || p.step > 0); ++l) {
    weigh_corners(p.lattices[l], item, tile, counts.first_of(l, corners));
    find_vertices(p.lattices[l], item, tile, counts.first_of(l, corners));
  }
  const Classes classes(p);
  const TileArrays arrays(p, item, tile);
  const MulticlassStep step(p, classes, arrays, corners, counts);
  if (!p.is_backward) {
    for (int place = 0; place < kStepPoints; ++place) step.forward(place, point_at(p, tile, place));
    return;
  }

  Classes::Row d_coefficients[kLattices] = {};
  for (int place = 0; place < kStepPoints; ++place)
    step.backward(place, point_at(p, tile, place), d_coefficients);
  for (int l = 0; l < kLattices; ++l) {
    for (int c = 0; c < p.width; ++c)
      arrays.sums[l * p.width + c] += d_coefficients[l].at[c / kPackClasses].at[c % kPackClasses];
    float* const d_scales = arrays.sums + p.coefficient_count() + l * p.lattices[0].cloud.dims;
    if (p.with_features)
      add_feature_gradients(p, l, item, tile, counts.first_of(l, corners), d_scales);
  }
}

// Goes through the tiles that have any of these vertices of lattice l.
void splat_part(const StepParams& p, int l, int64_t item, const VertexRange& own) {
  const Lattice& lattice = p.lattices[l];
  const Classes classes(p);
  for (int tile = 0; tile < lattice.cloud.tiling.tiles; ++tile) {
    if (!own.meets(lattice, item, tile)) continue;
    Corner corners[kMaxCorners * kStepPoints];
    weigh_corners(lattice, item, tile, corners);
    const TileArrays arrays(p, item, tile);
    const float* const rows = arrays.splatted(p, l);
    Classes::Row sum = {};
    const auto add_entry = [&](int entry, int) {
      for (int i = 0; i < classes.packs(); ++i)
        multiply_add(sum.at[i], corners[entry].weight, classes.load(rows, entry % kStepPoints, i));
    };
    const auto flush = [&](int vertex) {
      for (int i = 0; i < classes.packs(); ++i) {
        if (own.has(vertex))
          *reinterpret_cast<Pack*>(classes.address(arrays.lattices[l].targets, vertex, i)) +=
              sum.at[i];
        sum.at[i] = {};
      }
    };
    walk_tile(lattice, item, tile, add_entry, flush);
  }
}

}  // namespace

void run_multiclass_step(const Device& device, const StepParams& p) {
  constexpr int kTilesPerTask = 2;
  const Cloud& cloud = p.lattices[0].cloud;
  for_each_range(device, cloud.items, p.is_repeat ? 0 : cloud.tiling.tiles, kTilesPerTask,
                 [&](int64_t item, int begin, int end) {
                   for (int tile = begin; tile < end; ++tile) update_tile(p, item, tile);
                 });
  if (p.fields == 0) return;
  const int parts = ceil_div(device.threads(), cloud.items);
  for_each_range(device, cloud.items, parts, 1, [&](int64_t item, int part, int) {
    for (int l = 0; l < kLattices && !p.skips(item); ++l)
      splat_part(p, l, item, {p.lattices[l], item, part, parts});
  });
}

}  // namespace jaxops::filtering
