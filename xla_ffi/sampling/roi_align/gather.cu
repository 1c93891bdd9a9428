// The two kernels of RoIAlign that read the features: the crops, and the gradients of the boxes.
//
// A *task* is one vector of channels of one bin. Adjacent threads take adjacent tasks, and a block
// stays within one RoI, whose bins share their pixels in L1.
#include "core/cuda/bilinear_rows.cuh"
#include "core/cuda/warp.cuh"
#include "sampling/roi_align/math.h"

namespace jaxops::sampling {
namespace {

constexpr int kThreads = 256;
constexpr int kBlockTasks = 8 * kThreads;  // enough to amortise the set-up of an RoI in each thread

struct CropTasks {
  FastDivmod vectors, bins_x;
  int count;  // in one crop

  CropTasks(const RoiParams& p, int width)
      : vectors(p.channels / width), bins_x(p.bins_x), count(p.bins() * vectors.value()) {}

  // Calls body(its channels of the features, the bin's row, its column) for one task.
  template <typename T, int kWidth, typename Body>
  __device__ void run(const T* features, int task, const Body& body) const {
    const int channel = vectors.divmod(task) * kWidth, j = bins_x.divmod(task);
    body(ChannelVector<T, kWidth>{features + channel, unsigned(vectors.value() * kWidth)}, task, j);
  }
};

// A block takes one of the `parts` of a crop.
template <typename T, int kWidth>
__global__ void __launch_bounds__(kThreads, sizeof(T) < sizeof(double) ? 4 : 1)
    crop_kernel(const __grid_constant__ RoiParams p, const CropTasks tasks,
                const FastDivmod parts) {
  using Real = Accumulator<T>;
  const int64_t item = grid_item();
  if (item >= p.items) return;
  int index = blockIdx.x;
  const unsigned part = parts.divmod(index);
  const Roi<Real> roi(p, item, index);
  const T* const features = roi.level().features.template item<const T>(item);
  T* const crop = p.crop<T>(item, index);
  const Real weight = roi.sample_weight();
  // The parts are equal but for the last, and start on whole warps.
  const unsigned length = round_up((tasks.count - 1) / parts.value() + 1, kWarpSize);
  const unsigned end = min((part + 1) * length, tasks.count);
  for (unsigned task = part * length + threadIdx.x; task < end; task += kThreads) {
    tasks.run<T, kWidth>(features, task, [&](const auto& channels, int i, int j) {
      auto sum = filled<Vector<Real, kWidth>>(roi.is_invalid() ? kNaN<Real> : 0);
      roi.add_samples(i, j, sum, [&](const auto& sample, auto& row) {
        channels.gather(sample.cell.terms(weight), row);
      });
      channels.store(crop + task * kWidth, sum);
    });
  }
}

// A block takes a whole RoI, and sums its threads' terms in a fixed order.
template <typename T, int kWidth>
__global__ void __launch_bounds__(kThreads)
    box_gradient_kernel(const __grid_constant__ RoiParams p, const CropTasks tasks) {
  using Real = Accumulator<T>;
  using Sums = typename Roi<Real>::Sums;
  __shared__ Sums totals;
  const int64_t item = grid_item();
  if (item >= p.items) return;
  const Roi<Real> roi(p, item, blockIdx.x);
  const T* const features = roi.level().features.template item<const T>(item);
  const ChannelVector<T, kWidth> cotangent{p.crop<const T>(item, blockIdx.x), kWidth};
  Sums sums = {};
  for (unsigned task = threadIdx.x; task < tasks.count; task += kThreads) {
    const auto dy = cotangent.load(task);
    sums.at[5] += any_nonzero(dy);
    tasks.run<T, kWidth>(features, task, [&](const auto& channels, int i, int j) {
      roi.add_samples(i, j, sums, [&](const auto& sample, Sums& row) {
        roi.add_gradient(sample, channels.dots(sample.cell.pixels, dy), row);
      });
    });
  }
  const Real total = block_sums<kThreads>(sums);
  if (threadIdx.x < std::size(totals.at)) totals.at[threadIdx.x] = total;
  __syncthreads();
  if (threadIdx.x > 0) return;
  roi.store_gradient(totals,
                     p.d_boxes.contiguous_item<Real>(item) + int64_t{blockIdx.x} * p.box_numbers());
}

}  // namespace

void crop_rois(const Device& device, const RoiParams& p) {
  const bool is_aligned = p.is_aligned_to(kVectorBytes);
  dispatch_channel_vector(p.y.dtype, p.channels, is_aligned, [&](auto element, auto width) {
    const CropTasks tasks(p, width);
    const int64_t parts = ceil_div(tasks.count, kBlockTasks);
    launch(device, crop_kernel<decltype(element), width>, item_grid(p.rois * parts, p.items),
           kThreads, 0, p, tasks, FastDivmod(parts));
  });
}

void box_gradients(const Device& device, const RoiParams& p) {
  const bool is_aligned = p.is_aligned_to(kVectorBytes);
  dispatch_channel_vector(p.y.dtype, p.channels, is_aligned, [&](auto element, auto width) {
    launch(device, box_gradient_kernel<decltype(element), width>, item_grid(p.rois, p.items),
           kThreads, 0, p, CropTasks(p, width));
  });
}

}  // namespace jaxops::sampling
