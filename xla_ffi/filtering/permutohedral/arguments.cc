#include "filtering/permutohedral/arguments.h"

#include "filtering/checks.h"

namespace jaxops::filtering {
namespace {

// The attributes side_x and side_y are the base-2 logarithms of a tile's sides. Its depth makes up
// the rest of its 2^size_log2 points.
Tiling read_tiling(const Call& call, int size_log2, int entries) {
  Tiling tiling;
  const unsigned x = call.attribute("side_x", 0, size_log2),
                 y = call.attribute("side_y", 0, size_log2 - x);
  tiling.bits[2] = {0, (1u << x) - 1};
  tiling.bits[1] = {x, (1u << y) - 1};
  tiling.bits[0] = {x + y, (1u << (size_log2 - x - y)) - 1};
  tiling.points = tiling.tiles = 1;
  for (int a = 0; a < 3; ++a) {
    tiling.extent[a] = call.attribute(kExtents[a], 1, INT32_MAX);
    tiling.along[a] = FastDivmod(ceil_div(tiling.extent[a], tiling.bits[a].mask + 1));
    tiling.tiles = positive("the number of tiles", int64_t{tiling.tiles} * tiling.along[a].value(),
                            INT32_MAX / entries);
    tiling.points *= tiling.extent[a];
  }
  return tiling;
}

template <typename Find>
void read_arrays(Lattice& lattice, const Find& find) {
  const int64_t tiles = lattice.cloud.tiling.tiles, entries = lattice.entries;
  lattice.order = aligned(find("order").view(DType::kUInt16, {tiles, entries}));
  lattice.starts =
      find("starts").view(DType::kUInt16, {tiles, lattice.is_sorted ? entries / kChunk : 1});
  lattice.vertices = find("vertices").view(DType::kInt32, {tiles, entries});
  const Buffer neighbours = find("neighbours");
  lattice.pairs = bounded("the number of pairs of neighbours", neighbours.item_shape(3)[1],
                          ceil_div(lattice.capacity, 2), int64_t{lattice.capacity});
  lattice.neighbours =
      aligned(neighbours.view(DType::kInt32, {lattice.cloud.dims + 1, lattice.pairs, 2}));
  lattice.counts = find("counts").view(DType::kInt32, {kCounts});
}

// Reads all of a lattice but its arrays.
Lattice read_layout(const Call& call, LatticeForm form, const std::string& prefix) {
  const bool is_sorted = form == LatticeForm::kSorted;
  Lattice lattice{};
  Cloud& cloud = lattice.cloud;
  const Buffer colours = call.operand(prefix + "colours"), scales = call.operand(prefix + "scales");
  const DType dtype = real_dtype(scales);
  cloud.items = call.items();
  cloud.dims = positive("the number of features", scales.item_shape(1)[0], kMaxDims);
  const int axes = call.attribute("axes", 0, std::min(cloud.dims, 3));
  cloud.colours = cloud.dims - axes;
  const bool colour_first = call.attribute("colour_first", 0, 1);
  cloud.first_colour = colour_first ? 0 : axes;
  const int tile_points = dtype == DType::kFloat32 && cloud.dims <= kMaxKnownDims
                              ? kTilePoints<Dims<1>>
                              : kTilePoints<Dims<0>>;
  require(is_sorted || tile_points == kTilePoints<Dims<1>>, "only a lattice of up to ",
          kMaxKnownDims, " float32 features may be unsorted");
  lattice.is_sorted = is_sorted;
  lattice.entries = tile_points * (cloud.dims + 1);
  cloud.tiling = read_tiling(call, ceil_log2(tile_points), lattice.entries);
  std::fill_n(cloud.axis, cloud.dims, -1);
  for (int axis = 3 - axes, j = colour_first ? cloud.colours : 0; axis < 3; ++axis, ++j) {
    cloud.axis[j] = axis;
    cloud.bits[j] = cloud.tiling.bits[axis];
  }
  lattice.capacity = call.attribute((prefix + "capacity").c_str(), 1,
                                    int64_t{cloud.tiling.tiles} * lattice.entries);
  cloud.scales = scales.view(dtype, {cloud.dims});
  // A second lattice is the CRF's Gaussian one, which has no colours, and so no origins.
  if (prefix.empty()) cloud.origins = call.operand("origins").optional_view(dtype, {cloud.dims});
  require(bool(colours) == (cloud.colours > 0), "expected ", cloud.colours, " colours");
  cloud.colour = colours.optional_view(dtype, {cloud.tiling.points, cloud.colours});
  return lattice;
}

}  // namespace

Lattice read_lattice(const Call& call, LatticeForm form, const std::string& prefix) {
  Lattice lattice = read_layout(call, form, prefix);
  read_arrays(lattice, [&](const char* name) { return call.operand(prefix + name); });
  return lattice;
}

Lattice read_new_lattice(const Call& call, LatticeForm form) {
  Lattice lattice = read_layout(call, form, "");
  read_arrays(lattice, [&](const char* name) { return call.result(name); });
  return lattice;
}

Batched aligned(const Batched& buffer) {
  require(buffer.aligned(16), "a lattice's buffers must be aligned to 16 bytes");
  return buffer;
}

Batched scratch_items(Call& call, std::string_view name, const Shape& bytes) {
  Batched buffer;
  buffer.bytes_per_item = product(bytes);
  buffer.data = call.scratch<char>(name, product({call.items(), buffer.bytes_per_item}));
  return aligned(buffer);
}

}  // namespace jaxops::filtering
