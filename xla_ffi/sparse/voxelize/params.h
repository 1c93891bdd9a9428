// From points to a canonical tensor: the checked arguments, and what each back end provides.
#pragma once

#include "core/ffi/call.h"
#include "core/ffi/device.h"
#include "sparse/site.h"

namespace jaxops::sparse {

// A row to be sorted by its site.
struct Record {
  Site site;
  int row, item;

  JAXOPS_HD bool is_dropped() const { return site.batch == INT_MAX; }
  JAXOPS_HD bool operator<(const Record& other) const {
    if (item != other.item) return item < other.item;
    const Key own = site.key(), others = other.site.key();
    return own != others ? own < others : row < other.row;
  }
};

// Sorts the points by site, and merges those that share one.
struct MergeParams {
  int points;
  Batched coords;
  Batched index;     // for each point, the row that it went to, or -1
  Batched rows;      // the points in sorted order
  Batched segments;  // for each of those, the row that it went to, or the capacity
  NewSites out;
};

// The cells floor((points - origin) / size). A cell out of the legal range, or NaN, becomes
// kFarCell.
struct CellParams {
  static constexpr int kFarCell = kCoordinateLimit + 256;

  int points;
  double origin[3], size[3];
  Batched coordinates, cells;
};

// Hard voxelisation. Each cloud keeps the first `max_voxels` cells that its points reach, in input
// order, and each of those voxels keeps its first `max_points` points. Voxel v of cloud b is row
// b * max_voxels + v.
struct HardVoxelParams {
  int points, clouds, max_voxels, max_points;
  int sides[3];
  Batched cells;     // (points, 4), as sites. A point outside the clouds or the grid is dropped.
  Batched sources;   // (rows, max_points): the point in each slot, or -1
  Batched coords;    // (rows, 4), or -1
  Batched counts;    // (rows)
  Batched index;     // (points): the row of each, or -1
  Batched required;  // (clouds): the occupied cells

  int64_t rows() const { return int64_t{clouds} * max_voxels; }
};

void fill_hard_voxels(const Device& device, Call& call, const HardVoxelParams& p);
void find_cells(const Device& device, int64_t items, const CellParams& p);
void merge_sites(const Device& device, Call& call, const MergeParams& p);

// CUB's merge sort on CUDA, and std::sort on the CPU.
void sort_records(const Device& device, Call& call, Record* records, int64_t count);

}  // namespace jaxops::sparse
