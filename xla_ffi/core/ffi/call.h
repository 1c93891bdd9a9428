// One FFI call, decoded: its operands, results, attributes and scratch memory, and the checks on
// them.
//
// A target has a fixed list of operands and of results, which its handler names with
// `Call::declare`. XLA passes only those that are present, so the attributes `operands` and
// `results` are bit masks over the two lists. The attribute `batch_rank` is the number of leading
// axes (see batched.h). A last result beyond the mask is the scratch memory, which the handler
// divides into named parts.
#pragma once

#include <functional>
#include <initializer_list>
#include <string>
#include <string_view>
#include <vector>

#include "core/dtype.h"
#include "core/ffi/batched.h"

namespace jaxops {

using Shape = std::vector<int64_t>;

int64_t product(const Shape& shape);

inline Shape without_last(Shape shape) { return shape.pop_back(), shape; }
inline Shape with_last(Shape shape, int64_t size) { return shape.push_back(size), shape; }

struct RawBuffer {
  void* data;
  DType dtype;
  Shape shape;
};

// An operand or a result, which may be absent. Its `view` functions check it, and throw if it is
// not what the handler expects.
class Buffer {
 public:
  enum Role { kOperand, kResult };

  Buffer(std::string_view name, const RawBuffer* raw, const Shape& batch, Role role)
      : name_(name), raw_(raw), batch_(batch), is_result_(role == kResult) {}

  explicit operator bool() const { return raw_ != nullptr; }
  DType dtype() const { return present().dtype; }
  DType float_dtype() const;  // which refuses any other
  int64_t bytes() const;

  // The shape of one item, which must have this rank.
  Shape item_shape(size_t rank) const;
  // The same for an item of any rank from 1 on.
  Shape item_shape() const;
  // The size of the last batch axis, which is the op's own and not one of `vmap`.
  int64_t op_batch_size() const { return present().shape[batch_.size() - 1]; }

  // Checks the buffer and returns its view. A result must have the whole batch.
  Batched view(DType dtype, const Shape& item) const;
  // The same for a buffer that may be absent.
  Batched optional_view(DType dtype, const Shape& item) const;
  // The same for a buffer that may be absent and may have any floating dtype.
  Batched optional_floats(const Shape& item) const;
  // The same for a buffer that may be absent, and may be summed over the last batch axis.
  Batched optional_sum(DType dtype, const Shape& item) const;

 private:
  const RawBuffer& present() const;
  Batched checked_view(DType dtype, const Shape& item, size_t whole_axes) const;

  std::string_view name_;
  const RawBuffer* raw_;
  const Shape& batch_;
  bool is_result_;
};

class Call {
 public:
  using Attributes = std::function<int64_t(std::string_view)>;
  using Names = std::vector<std::string_view>;

  Call(std::vector<RawBuffer> operands, std::vector<RawBuffer> results, Attributes attributes);

  // Names the target's operands and results, in the order of the Python records that hold them. A
  // handler calls this first. It refuses buffers beyond the lists, since such a result would stay
  // unwritten.
  void declare(Names operands, Names results);

  Buffer operand(std::string_view name) const;
  Buffer result(std::string_view name) const;

  int64_t items() const { return items_; }
  int64_t op_batch_size() const { return batch_.back(); }
  // Whether an operand shares some axes of the batch and not others.
  bool shares_in_part() const;

  // An integer attribute, which must lie in [least, most].
  int64_t attribute(const char* name, int64_t least, int64_t most) const;

  // A real attribute, which is passed as the bits of a float64.
  double real_attribute(const char* name) const { return bit_cast<double>(attributes_(name)); }
  double real_attribute(const char* name, double least, double most) const {
    return bounded(name, real_attribute(name), least, most);
  }

  // Takes `count` uninitialised elements of the scratch memory, aligned to 256 bytes. The op's
  // `scratch_parts` in Python must list a part of this name that is large enough. A name may be
  // taken several times, and that part must then hold them all.
  template <typename T>
  T* scratch(std::string_view name, int64_t count) {
    return static_cast<T*>(take_scratch(name, count, sizeof(T)));
  }

  // The names that were declared, and the bytes that each part of the scratch memory took, as JSON.
  std::string describe() const;

 private:
  struct ScratchPart {
    std::string_view name;
    int64_t bytes;
  };

  void* take_scratch(std::string_view name, int64_t count, int64_t width);

  std::vector<RawBuffer> operands_, results_;
  Attributes attributes_;
  uint32_t operand_mask_, result_mask_;
  Names operand_names_, result_names_;
  Shape batch_;
  int64_t items_;
  char* scratch_ = nullptr;
  int64_t scratch_bytes_ = 0, scratch_used_ = 0;
  std::vector<ScratchPart> scratch_parts_;
};

}  // namespace jaxops
