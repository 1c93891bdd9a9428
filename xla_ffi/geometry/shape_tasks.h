// A parallel loop over shapes, which may give each of them several lanes of a GPU.
#pragma once

#include "core/parallel/for_each.h"
#include "geometry/variant.h"

namespace jaxops::geometry {

template <typename Task, int lanes>
struct OnLanes {
  Task task;
  JAXOPS_HD void operator()(int64_t thread) const { task(thread / lanes); }
};

// Runs `count` tasks, each for one shape or pair. make_task(variant) gives the functor, for V or
// for V with several lanes. One thread's hull is a long chain of dependent steps, so a GPU takes
// several lanes for each task as long as it has threads to spare.
template <typename V, typename MakeTask>
void for_each_shape(const Device& device, int64_t count, const MakeTask& make_task) {
#ifdef __CUDACC__
  if constexpr (V::kCapacity == kFewPoints) {
    constexpr int kLanes = 4, kThreadsPerMultiprocessor = 1024;
    if (count * kLanes <=
        kThreadsPerMultiprocessor * device_attribute(cudaDevAttrMultiProcessorCount)) {
      auto task = make_task(Variant<typename V::Real, kFewPoints, kLanes>{});
      return for_each(device, count * kLanes, OnLanes<decltype(task), kLanes>{task});
    }
  }
#endif
  for_each(device, count, make_task(V{}));
}

// The same for `Task<variant>{fields...}`, on shapes of this dtype and up to so many points.
template <template <typename> class Task, typename... Fields>
void for_each_shape(const Device& device, int64_t count, DType dtype, int points,
                    const Fields&... fields) {
  dispatch_variant(dtype, points, [&](auto variant) {
    for_each_shape<decltype(variant)>(device, count,
                                      [&](auto own) { return Task<decltype(own)>{fields...}; });
  });
}

}  // namespace jaxops::geometry
