// One step of the fused CRF on more than two classes, on the CPU. The voxels are updated in
// parallel over tiles, and then splatted in parallel over ranges of vertices. So every sum has a
// fixed order.
#include "core/parallel/for_each.h"
#include "filtering/crf/fused/multiclass/math.h"
#include "filtering/permutohedral/sorted_tile_cpu.h"

namespace jaxops::filtering {
namespace {

template <int kDims>
void weigh_corners(const Lattice& lattice, const Elevation<float>& elevation, int64_t item,
                   int tile, Corner* corners) {
  const TileSimplices<kDims> simplices(lattice.cloud, elevation, item, tile);
  for (int place = 0; place < kStepPoints; ++place) simplices.weigh(place, corners);
}

void find_vertices(const Lattice& lattice, int64_t item, int tile, Corner* corners) {
  for (int entry = 0; entry < lattice.entries; ++entry) corners[entry].vertex = kMasked;
  walk_tile(
      lattice, item, tile, [&](int entry, int vertex) { corners[entry].vertex = vertex; },
      [](int) {});
}

template <int kDims>
void add_feature_gradients(const StepParams& p, int l, const Elevation<float>& elevation,
                           int64_t item, int tile, const Corner* corners, float* d_scales) {
  const TileSimplices<kDims> simplices(p.lattices[l].cloud, elevation, item, tile);
  typename TileSimplices<kDims>::Values sums = {};
  for (int place = 0; place < kStepPoints; ++place) {
    simplices.backward(place, corners, sums, p.d_colour.contiguous_item<float>(item),
                       p.step == p.iterations);
  }
  for (int j = 0; j < kDims; ++j) d_scales[j] += sums.at[j];
}

template <int kAxes, int kColours>
void update_tile(const StepParams& p, const Elevation<float>& elevation, int64_t item, int tile) {
  using Step = MulticlassStep<kAxes, kColours>;
  constexpr int kDims = kAxes + kColours;
  Corner bilateral[Step::kEntries], *const gaussian = Step::corners_of(1, bilateral);
  if (p.is_backward || p.step > 0) {
    weigh_corners<kDims>(p.lattices[0], elevation, item, tile, bilateral);
    weigh_corners<kAxes>(p.lattices[1], elevation, item, tile, gaussian);
    find_vertices(p.lattices[0], item, tile, bilateral);
    find_vertices(p.lattices[1], item, tile, gaussian);
  }
  const Classes classes(p);
  const TileArrays arrays(p, item, tile);
  const Step step(p, classes, arrays, tile, bilateral);
  if (!p.is_backward) {
    for (int place = 0; place < kStepPoints; ++place) step.forward(place);
    return;
  }

  Classes::Row d_coefficients[kLattices] = {};
  for (int place = 0; place < kStepPoints; ++place) step.backward(place, d_coefficients);
  for (int l = 0; l < kLattices; ++l) {
    for (int c = 0; c < p.width; ++c)
      arrays.sums[l * p.width + c] += d_coefficients[l].at[c / kPackClasses].at[c % kPackClasses];
  }
  if (!p.with_features) return;
  float* const d_scales = arrays.sums + p.coefficient_count();
  add_feature_gradients<kDims>(p, 0, elevation, item, tile, bilateral, d_scales);
  add_feature_gradients<kAxes>(p, 1, elevation, item, tile, gaussian, d_scales + kDims);
}

// Goes through the tiles that have any of these vertices of lattice l.
template <int kDims>
void splat_part(const StepParams& p, int l, const Elevation<float>& elevation, int64_t item,
                const VertexRange& own) {
  const Lattice& lattice = p.lattices[l];
  const Classes classes(p);
  for (int tile = 0; tile < lattice.cloud.tiling.tiles; ++tile) {
    if (!own.meets(lattice, item, tile)) continue;
    Corner corners[(kDims + 1) * kStepPoints];
    weigh_corners<kDims>(lattice, elevation, item, tile, corners);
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
  const Elevation<float> elevation;
  const int parts = ceil_div(device.threads(), cloud.items);
  dispatch_axes_and_colours(p, [&](auto axes, auto colours) {
    constexpr int kAxes = decltype(axes)::value, kColours = decltype(colours)::value;
    for_each_range(device, cloud.items, p.is_repeat ? 0 : cloud.tiling.tiles, kTilesPerTask,
                   [&](int64_t item, int begin, int end) {
                     for (int tile = begin; tile < end; ++tile)
                       update_tile<kAxes, kColours>(p, elevation, item, tile);
                   });
    if (p.fields == 0) return;
    for_each_range(device, cloud.items, parts, 1, [&](int64_t item, int part, int) {
      if (p.skips(item)) return;
      splat_part<kAxes + kColours>(p, 0, elevation, item, {p.lattices[0], item, part, parts});
      splat_part<kAxes>(p, 1, elevation, item, {p.lattices[1], item, part, parts});
    });
  });
}

}  // namespace jaxops::filtering
