#include <memory>
#include <mutex>
#include <set>
#include <shared_mutex>
#include <stdexcept>
#include <string>
#include <utility>

#include "core/cuda/launch.cuh"
#include "core/cuda/preload.h"

namespace jaxops {
namespace {

template <auto destroy>
struct Destroy {
  template <typename Handle>
  void operator()(Handle handle) const {
    destroy(handle);
  }
};

using Stream = std::unique_ptr<CUstream_st, Destroy<cudaStreamDestroy>>;
using Graph = std::unique_ptr<CUgraph_st, Destroy<cudaGraphDestroy>>;
using GraphExec = std::unique_ptr<CUgraphExec_st, Destroy<cudaGraphExecDestroy>>;

// A kernel that once fails to load keeps failing until the process ends. So on a full GPU we do not
// try, and the call works as soon as there is room.
void require_room_to_load() {
  constexpr size_t kLeastFreeBytes = 32 << 20;  // our largest kernels need a few pages of 2 MiB
  size_t free, total;
  check_cuda(cudaMemGetInfo(&free, &total));
  if (free >= kLeastFreeBytes) return;
  throw std::runtime_error("only " + std::to_string(free >> 20) +
                           " MiB of GPU memory is free outside XLA's pool, which is too little to "
                           "load kernels. Stop other work on this GPU, or lower "
                           "XLA_PYTHON_CLIENT_MEM_FRACTION.");
}

// Stream capture records launches, CUB's too, without running them.
Graph capture(const Stream& stream, const std::function<void(const Device&)>& enqueue) {
  cudaGraph_t graph = nullptr;
  check_cuda(cudaStreamBeginCapture(stream.get(), cudaStreamCaptureModeRelaxed));
  try {
    enqueue(Device{stream.get()});
  } catch (...) {
    cudaStreamEndCapture(stream.get(), &graph);
    const Graph discarded(graph);
    throw;
  }
  check_cuda(cudaStreamEndCapture(stream.get(), &graph));
  return Graph(graph);
}

struct Preloaded {
  std::shared_mutex mutex;
  std::set<std::pair<int, uint64_t>> calls;  // by GPU and signature
} preloaded;

int current_gpu() {
  int ordinal = 0;
  cudaGetDevice(&ordinal);  // any failure shows again when kernels are loaded or launched
  return ordinal;
}

}  // namespace

// Instantiating and uploading a graph loads its kernels and reserves their stack.
void preload_kernels(const std::function<void(const Device&)>& enqueue) {
  require_room_to_load();
  cudaStream_t new_stream;
  check_cuda(cudaStreamCreateWithFlags(&new_stream, cudaStreamNonBlocking));
  const Stream stream(new_stream);
  const Graph graph = capture(stream, enqueue);
  cudaGraphExec_t new_executable;
  check_cuda(cudaGraphInstantiate(&new_executable, graph.get()));
  const GraphExec executable(new_executable);
  check_cuda(cudaGraphUpload(executable.get(), stream.get()));
  check_cuda(cudaStreamSynchronize(stream.get()));
}

bool is_preloaded(uint64_t signature) {
  const std::shared_lock lock(preloaded.mutex);
  return preloaded.calls.count({current_gpu(), signature});
}

void note_preloaded(uint64_t signature) {
  const std::unique_lock lock(preloaded.mutex);
  preloaded.calls.insert({current_gpu(), signature});
}

}  // namespace jaxops
