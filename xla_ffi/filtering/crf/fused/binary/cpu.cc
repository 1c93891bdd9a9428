// One step of the fused CRF on two classes, on the CPU. Tiles sum their segments in parallel, and
// those sums then go to the vertices in a fixed order.
#include "core/parallel/for_each.h"
#include "filtering/crf/fused/binary/math.h"

namespace jaxops::filtering {
namespace {

Fields* segment_sums(const StepParams& p, int l, int64_t item, int tile) {
  const Lattice& lattice = p.lattices[l];
  return reinterpret_cast<Fields*>(p.segment_sums[l]) +
         (item * lattice.cloud.tiling.tiles + tile) * lattice.entries;
}

template <int kCorners, bool kBackward>
class TileAccumulator {
 public:
  using Row = VertexRow<kBackward>;

  TileAccumulator(const StepParams& p, int l, const ItemArrays& arrays, int64_t item, int tile)
      : count_(arrays.lattices[l].segments(tile)),
        order_(arrays.lattices[l].order + tile * p.lattices[l].entries),
        sums_(segment_sums(p, l, item, tile)) {
    const ItemLattice& lattice = arrays.lattices[l];
    for (int i = 0; i < count_; ++i) {
      rows_[i] = lattice.row<kBackward>(p, lattice.vertex(tile, i));
      sums_[i] = {};
    }
  }

  void segments(unsigned place, unsigned* segments) const {
    for (int k = 0; k < kCorners; ++k)
      segments[k] = std::min<int>(order_[k * kStepPoints + unsorted_index(place)], count_ - 1);
  }
  void read(const unsigned* segments, Row* rows) const {
    for (int k = 0; k < kCorners; ++k) rows[k] = rows_[segments[k]];
  }
  void add(const unsigned* segments, const float* weights, const Fields& fields) const {
    for (int k = 0; k < kCorners; ++k) multiply_add(sums_[segments[k]], weights[k], fields);
  }

 private:
  const int count_;
  const uint16_t* const order_;
  Fields* const sums_;
  Row rows_[kCorners * kStepPoints];
};

template <int kAxes, int kColours, bool kBackward>
struct Accumulators {
  static constexpr bool kHasFarVoxels = true;
  TileAccumulator<kAxes + kColours + 1, kBackward> bilateral;
  TileAccumulator<kAxes + 1, kBackward> gaussian;
};

template <int kAxes, int kColours, bool kBackward>
void step_tiles(const StepParams& p, int64_t item, int part, int begin, int end) {
  using Work = TileStep<kAxes, kColours, kBackward>;
  if (p.skips(item)) return;
  const Elevation<float> elevation;
  const ItemArrays arrays(p, item);
  for (int tile = begin; tile < end; ++tile) {
    const Accumulators<kAxes, kColours, kBackward> accumulators{{p, 0, arrays, item, tile},
                                                                {p, 1, arrays, item, tile}};
    const Work work(p, elevation, arrays, tile);
    const Tile<Dims<1>> points(p.lattices[0].cloud, tile);
    typename Work::Sums sums = {};
    for (int place = 0; place < kStepPoints; ++place) {
      if (!points.point(place).is_real) continue;
      const auto inputs = work.load(place);
      if constexpr (kBackward) {
        const auto splats = work.backward(accumulators, inputs, sums);
        if (p.fields) work.splat(accumulators, inputs, splats);
      } else if (p.fields) {
        work.forward(accumulators, inputs);
      } else {
        work.finish(accumulators, inputs);
      }
    }
    if (kBackward) p.sums.contiguous_item<typename Work::Sums>(item)[part] += sums;
  }
}

void add_segments(const StepParams& p, int l, int64_t item) {
  if (p.skips(item)) return;
  const ItemLattice lattice(p, l, item);
  for (int tile = 0; tile < p.lattices[l].cloud.tiling.tiles; ++tile) {
    const Fields* const sums = segment_sums(p, l, item, tile);
    for (int i = lattice.segments(tile); i-- > 0;) {
      const int vertex = lattice.vertex(tile, i);
      for (int field = 0; vertex >= 0 && field < p.fields; ++field)
        *lattice.target(field, vertex) += sums[i].at[field];
    }
  }
}

}  // namespace

void run_binary_step(const Device& device, const StepParams& p) {
  constexpr int kTilesPerTask = 4;
  const Cloud& cloud = p.lattices[0].cloud;
  const int64_t tiles_per_task =
      p.is_backward ? ceil_div(cloud.tiling.tiles, p.parts) : kTilesPerTask;
  dispatch_axes_and_colours(p, [&](auto axes, auto colours) {
    for_each_range(
        device, cloud.items, cloud.tiling.tiles, tiles_per_task,
        [&](int64_t item, int begin, int end) {
          constexpr int kAxes = decltype(axes)::value, kColours = decltype(colours)::value;
          if (p.is_backward)
            return step_tiles<kAxes, kColours, true>(p, item, begin / tiles_per_task, begin, end);
          step_tiles<kAxes, kColours, false>(p, item, 0, begin, end);
        });
  });
  if (p.fields == 0) return;
  device.parallel_for(cloud.items * kLattices,
                      [&](int64_t task) { add_segments(p, task % kLattices, task / kLattices); });
}

}  // namespace jaxops::filtering
