// The CPU's `Device`: parallel loops on XLA's thread pool.
#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <cstring>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "core/ffi/device.h"
#include "core/portable.h"
#include "xla/ffi/api/ffi.h"

namespace jaxops {
namespace {

// A handler may itself occupy a thread of the pool, and so may all its concurrent siblings, so a
// scheduled helper may never start while the caller waits. Hence the caller works through the
// tasks too, and waits for tasks that were claimed, never for helpers. A helper that starts late
// finds nothing to claim, and touches only this object, which it keeps alive.
class TaskQueue {
 public:
  TaskQueue(int64_t count, const std::function<void(int64_t)>& task)
      : count_(count), task_(&task) {}

  void work() {
    int64_t done = 0;
    for (int64_t index = next_++; index < count_; index = next_++, ++done) (*task_)(index);
    std::lock_guard lock(mutex_);
    finished_ += done;
    if (finished_ == count_) all_finished_.notify_one();
  }

  void wait() {
    std::unique_lock lock(mutex_);
    all_finished_.wait(lock, [this] { return finished_ == count_; });
  }

 private:
  const int64_t count_;
  const std::function<void(int64_t)>* task_;
  std::atomic<int64_t> next_ = 0;
  int64_t finished_ = 0;
  std::mutex mutex_;
  std::condition_variable all_finished_;
};

constexpr int64_t kFilledPerTask = 1 << 20;  // bytes: enough to outweigh scheduling a task

}  // namespace

int64_t Device::threads() const { return std::max<int64_t>(pool->num_threads(), 1); }

void Device::parallel_for(int64_t count, const std::function<void(int64_t)>& task) const {
#ifdef __SANITIZE_THREAD__
  // The sanitizer cannot see into XLA's pool, and finds a race only between different threads.
  constexpr int64_t kThreads = 5;
  std::vector<std::thread> own;
  for (int64_t first = 0; first < std::min(count, kThreads); ++first) {
    own.emplace_back([&, first] {
      for (int64_t index = first; index < count; index += kThreads) task(index);
    });
  }
  for (std::thread& thread : own) thread.join();
  return;
#endif
  const auto queue = std::make_shared<TaskQueue>(count, task);
  for (int64_t helpers = std::min(count, threads()) - 1; helpers > 0; --helpers) {
    pool->Schedule([queue] { queue->work(); });
  }
  queue->work();
  queue->wait();
}

void Device::fill(void* data, int64_t bytes, uint8_t value) const {
  parallel_for(ceil_div(bytes, kFilledPerTask), [&](int64_t task) {
    const int64_t start = task * kFilledPerTask;
    std::memset(static_cast<char*>(data) + start, value, std::min(kFilledPerTask, bytes - start));
  });
}

void Device::copy(void* to, const void* from, int64_t bytes) const {
  if (bytes > 0) std::memcpy(to, from, bytes);
}

}  // namespace jaxops
