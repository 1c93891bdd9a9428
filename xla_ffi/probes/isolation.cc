#include "probes/isolation.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "probes/probes.h"

namespace jaxops::probes {
namespace {

// NaN, or a huge integer: there, 0xff would pass for the -1 of padding.
uint8_t garbage(DType dtype) { return is_float(dtype) ? 0xff : 0x7f; }

std::mutex one_at_a_time;
Isolation* running = nullptr;

bool is_set(const char* word) {
  const char* words = std::getenv("JAXOPS_PROBES");
  return words && std::strstr(words, word);
}

}  // namespace

Isolation::Isolation(const Device& device, std::vector<RawBuffer>& operands,
                     std::vector<RawBuffer>& results)
    : lock_(one_at_a_time),
      device_(device),
      is_fresh_(is_set("fresh")),
      is_shifted_(is_set("shifted")) {
  running = this;
  for (RawBuffer& result : results) results_.push_back(redirect(result));
  for (RawBuffer& operand : operands) {
    const int64_t bytes = product(operand.shape) * byte_width(operand.dtype);
    const auto in_place = std::find_if(results_.begin(), results_.end(), [&](const Copy& result) {
      return result.original == operand.data && result.bytes == bytes;
    });
    const Copy copy = in_place == results_.end() ? redirect(operand) : *in_place;
    device.copy(operand.data = copy.data, copy.original, bytes);
  }
}

Isolation::~Isolation() { running = nullptr; }

void Isolation::copy_results_back() const {
  for (const Copy& result : results_) device_.copy(result.original, result.data, result.bytes);
}

void* Isolation::scratch(int64_t bytes) { return running->allocate(bytes, DType::kUInt8); }

void Isolation::Release::operator()(void* allocation) const { release(*device, allocation); }

void* Isolation::allocate(int64_t bytes, DType dtype, int64_t shift) {
  allocations_.emplace_back(acquire(device_, std::max<int64_t>(shift + bytes, 1)),
                            Release{&device_});
  char* const data = static_cast<char*>(allocations_.back().get()) + shift;
  if (!is_fresh_) device_.fill(data, bytes, garbage(dtype));
  return data;
}

Isolation::Copy Isolation::redirect(RawBuffer& buffer) {
  const int64_t width = byte_width(buffer.dtype), bytes = product(buffer.shape) * width;
  const Copy copy{buffer.data, allocate(bytes, buffer.dtype, is_shifted_ ? width : 0), bytes};
  buffer.data = copy.data;
  return copy;
}

}  // namespace jaxops::probes
