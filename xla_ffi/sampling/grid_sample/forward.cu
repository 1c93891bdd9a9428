// The samplers' forward pass on CUDA.
#include "sampling/grid_sample/scheduler.cuh"

namespace jaxops::sampling {
namespace {

template <typename V>
__global__ void __launch_bounds__(kThreads)
    blend_kernel(const __grid_constant__ Sampling p, const __grid_constant__ V v) {
  using T = typename V::T;
  const int64_t item = grid_item();
  if (item >= p.items) return;
  const auto points = v.points.on(p, item);
  const T* const x = opaque(p.x.item<const T>(item));
  T* const y = opaque(p.y.own_item<T>(item));
  v.walk.over(points, [&](int point, bool real, const auto& stored) {
    const auto place = points.place(stored, point);
    if (real && v.walk.member() == 0) points.mark(place, point);
    with_stencil<V::kTaps>(v.image, place.position, real && !place.lost, [&](auto stencil) {
      stencil.drop_weightless_taps();
      v.over_channels(p, [&](int first) {
        v.expect(x, stencil.offset(V::kStencilSize - 1) + first);
        typename V::Channels sum;
#pragma unroll
        for (int i = 0; i < V::kWidth; ++i) sum.at[i] = stencil.start();
#pragma unroll
        for (int tap = 0; tap < V::kStencilSize; ++tap) {
          add_product(sum, stencil.weight(tap),
                      V::load(x + (stencil.offset(tap) + first), stencil.has(tap)));
        }
        if constexpr (V::kWidth == 3) {  // a warp's real points are its first, and adjacent
          const int lanes = __popc(__ballot_sync(kWholeWarp, real));
          store_adjacent<kThreads>(y + 3u * __shfl_sync(kWholeWarp, point, 0), sum, 0, lanes);
        } else if (real) {
          store_pack(y + (typename V::Index(point) * p.channels + first), sum);
        }
      });
    });
  });
}

// Copies pixels as `words` words of `word_bytes` each, whatever their dtype.
template <typename Points>
__global__ void __launch_bounds__(kThreads)
    nearest_kernel(const __grid_constant__ Sampling p, const Points source,
                   const Image<typename Points::Real, Points::kAxes, uint64_t> image,
                   const Walk walk, int words, int word_bytes, uint64_t nan_bits) {
  const int64_t item = grid_item();
  if (item >= p.items) return;
  const auto points = source.on(p, item);
  walk.over(points, [&](int point, bool real, const auto& stored) {
    if (!real) return;
    const auto place = points.place(stored, point);
    if (walk.member() == 0) points.mark(place, point);
    const Stencil<typename Points::Real, Points::kAxes, 1, uint64_t> stencil(image, place.position,
                                                                             !place.lost);
    const auto copy = [&](auto fill) {
      using Word = decltype(fill);
      const Word* const from = p.x.item<const Word>(item) + stencil.offset(0);
      Word* const to = p.y.own_item<Word>(item) + int64_t{point} * words;
      for (int i = walk.member(); i < words; i += walk.lanes())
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

void sample_nearest(const Device& device, const Sampling& p) {
  const int64_t bytes = int64_t{p.channels} * byte_width(p.x.dtype);
  int word = kWordBytes;
  while (bytes % word != 0 || !p.x.aligned(word) || !p.y.aligned(word)) word /= 2;
  Sampling in_words = p;
  in_words.channels = bytes / word;
  const Walk walk(p, std::min(in_words.channels, kWarpSize));
  dispatch_any_points(p, [&](const auto& points) {
    using Points = std::decay_t<decltype(points)>;
    launch(device, nearest_kernel<Points>, item_grid(walk.tiles, p.items), kThreads, 0, p, points,
           in_words.image<typename Points::Real, Points::kAxes, uint64_t>(), walk,
           in_words.channels, word, p.nan_bits());
  });
}

}  // namespace

void sample(const Device& device, const Sampling& p) {
  if (p.mode == Mode::kNearest) return sample_nearest(device, p);
  dispatch_variant<false>(p, [&](auto v) {
    launch(device, blend_kernel<decltype(v)>, item_grid(v.walk.tiles, p.items), kThreads, 0, p, v);
  });
}

}  // namespace jaxops::sampling
