// The forward pass of sampling on CUDA, parallel over points and their channels.
#include "sampling/grid_sample/variant.cuh"

namespace jaxops::sampling {
namespace {

// Linear and cubic interpolation. A lane gathers every tap of its point for its own channels.
template <typename V>
__global__ void __launch_bounds__(kThreads)
    interpolate_kernel(const __grid_constant__ SampleParams p, const __grid_constant__ V v) {
  using T = typename V::T;
  const int64_t item = grid_item();
  if (item >= p.items) return;
  const auto points = v.points.for_item(p, item);
  const T* const x = opaque(p.x.item<const T>(item));
  T* const y = opaque(p.y.contiguous_item<T>(item));
  v.scheduler.for_each_point(points, [&](int point, bool is_real, const auto& stored) {
    const auto located = points.locate(stored, point);
    if (is_real && v.scheduler.lane_in_group() == 0) points.store_validity(located, point);
    with_stencil<V::kTaps>(v.image, located, is_real, [&](auto stencil) {
      stencil.drop_weightless_taps();
      v.for_each_channel_vector(p, [&](int first) {
        v.prefetch_next(x, stencil.offset(V::kStencilSize - 1) + first);
        typename V::Values sum;
#pragma unroll
        for (int i = 0; i < V::kWidth; ++i) sum.at[i] = stencil.start();
#pragma unroll
        for (int tap = 0; tap < V::kStencilSize; ++tap) {
          multiply_add(sum, stencil.weight(tap),
                       V::load(x + (stencil.offset(tap) + first), stencil.has(tap)));
        }
        if constexpr (V::kWidth == 3) {  // a warp's real points are its first, and adjacent
          const int lanes = __popc(__ballot_sync(kFullWarpMask, is_real));
          store_coalesced<kThreads>(y + 3u * __shfl_sync(kFullWarpMask, point, 0), sum, 0, lanes);
        } else if (is_real) {
          store_vector(y + (typename V::Index(point) * p.channels + first), sum);
        }
      });
    });
  });
}

// Nearest sampling copies a pixel as `words` words of `word_bytes` each, whatever its dtype.
template <typename Points>
__global__ void __launch_bounds__(kThreads)
    nearest_kernel(const __grid_constant__ SampleParams p, const Points source,
                   const Image<typename Points::Real, Points::kAxes, uint64_t> image,
                   const TileScheduler scheduler, int words, int word_bytes, uint64_t nan_bits) {
  const int64_t item = grid_item();
  if (item >= p.items) return;
  const auto points = source.for_item(p, item);
  scheduler.for_each_point(points, [&](int point, bool is_real, const auto& stored) {
    if (!is_real) return;
    const auto located = points.locate(stored, point);
    if (scheduler.lane_in_group() == 0) points.store_validity(located, point);
    const Stencil<typename Points::Real, Points::kAxes, 1, uint64_t> stencil(
        image, located.position, !located.is_absent);
    const auto copy = [&](auto fill) {
      using Word = decltype(fill);
      const Word* const from = p.x.item<const Word>(item) + stencil.offset(0);
      Word* const to = p.y.contiguous_item<Word>(item) + int64_t{point} * words;
      for (int i = scheduler.lane_in_group(); i < words; i += scheduler.lanes())
        to[i] = stencil.has(0) ? from[i] : fill;
    };
    const uint64_t fill = stencil.is_nan() ? nan_bits : 0;
    if (word_bytes == 1) return copy(uint8_t(fill));
    if (word_bytes == 2) return copy(uint16_t(fill));
    if (word_bytes == 4) return copy(uint32_t(fill));
    if (word_bytes == 8) return copy(fill);
    copy(ulonglong2{fill, fill});
  });
}

void sample_nearest(const Device& device, const SampleParams& p) {
  const int64_t bytes = int64_t{p.channels} * byte_width(p.x.dtype);
  int word = kVectorBytes;
  while (bytes % word != 0 || !p.x.aligned(word) || !p.y.aligned(word)) word /= 2;
  SampleParams in_words = p;
  in_words.channels = bytes / word;
  const TileScheduler scheduler(p, std::min(in_words.channels, kWarpSize));
  dispatch_any_points(p, [&](const auto& points) {
    using Points = std::decay_t<decltype(points)>;
    launch(device, nearest_kernel<Points>, item_grid(scheduler.tiles, p.items), kThreads, 0, p,
           points, in_words.image<typename Points::Real, Points::kAxes, uint64_t>(), scheduler,
           in_words.channels, word, p.nan_bits());
  });
}

}  // namespace

void sample(const Device& device, const SampleParams& p) {
  if (p.mode == Mode::kNearest) return sample_nearest(device, p);
  dispatch_variant<false>(p, [&](auto v) {
    launch(device, interpolate_kernel<decltype(v)>, item_grid(v.scheduler.tiles, p.items), kThreads,
           0, p, v);
  });
}

}  // namespace jaxops::sampling
