#include "common/handler.h"

#include <string>

#include "probes/isolation.h"
#include "xla/ffi/api/ffi.h"

namespace jaxops {
namespace {

namespace ffi = xla::ffi;

#ifdef JAXOPS_CUDA_MODULE
using Context = ffi::PlatformStream<CUstream_st*>;
Device make_device(CUstream_st* stream) { return {stream}; }
#else
using Context = ffi::ThreadPool;
Device make_device(ffi::ThreadPool& pool) { return {&pool}; }
#endif

DType decode(ffi::DataType dtype) {
  switch (dtype) {
    case ffi::F16:
      return DType::kFloat16;
    case ffi::BF16:
      return DType::kBFloat16;
    case ffi::F32:
      return DType::kFloat32;
    case ffi::F64:
      return DType::kFloat64;
    case ffi::S8:
      return DType::kInt8;
    case ffi::S16:
      return DType::kInt16;
    case ffi::S32:
      return DType::kInt32;
    case ffi::S64:
      return DType::kInt64;
    case ffi::U8:
      return DType::kUInt8;
    case ffi::U16:
      return DType::kUInt16;
    case ffi::U32:
      return DType::kUInt32;
    case ffi::U64:
      return DType::kUInt64;
    case ffi::PRED:
      return DType::kBool;
    default:
      return DType::kOther;
  }
}

RawBuffer decode(const ffi::AnyBuffer& buffer) {
  const auto shape = buffer.dimensions();
  return {buffer.untyped_data(), decode(buffer.element_type()), {shape.begin(), shape.end()}};
}

RawBuffer decode(ffi::Result<ffi::AnyBuffer>& result) { return decode(*result); }

template <typename Buffers>
std::vector<RawBuffer> decode_all(const Buffers& buffers) {
  std::vector<RawBuffer> decoded;
  for (size_t i = 0; i < buffers.size(); ++i) {
    auto buffer = buffers.template get<ffi::AnyBuffer>(i);
    require(buffer.has_value(), "operands and results must be arrays");
    decoded.push_back(decode(*buffer));
  }
  return decoded;
}

}  // namespace

std::vector<Target>& targets() {
  static std::vector<Target> list;
  return list;
}

const ffi::Ffi* bind(const char* name, Handler* handler) {
  auto run = [name, handler](ffi::CtxDecoding<Context>::Type context, ffi::RemainingArgs operands,
                             ffi::RemainingRets results, ffi::Dictionary attributes) {
    try {
      const Device device = make_device(context);
      auto inputs = decode_all(operands), outputs = decode_all(results);
#ifdef JAXOPS_PROBES
      const probes::Isolation isolation(device, inputs, outputs);
#endif
      Call call(std::move(inputs), std::move(outputs), [&](std::string_view key) {
        const auto value = attributes.get<int64_t>(key);
        require(value.has_value(), "attribute ", key, " is missing or not an int64");
        return *value;
      });
      handler(device, call);
#ifdef JAXOPS_PROBES
      isolation.copy_results_back();
#endif
      return ffi::Error::Success();
    } catch (const std::invalid_argument& error) {
      return ffi::Error::InvalidArgument(std::string(name) + ": " + error.what());
    } catch (const std::exception& error) {
      return ffi::Error::Internal(std::string(name) + ": " + error.what());
    }
  };
  return ffi::Ffi::Bind()
      .Ctx<Context>()
      .RemainingArgs()
      .RemainingRets()
      .Attrs()
      .To(run, {ffi::Traits::kCmdBufferCompatible})
      .release();
}

XLA_FFI_Error* invoke(const ffi::Ffi* bound, XLA_FFI_CallFrame* frame) {
  return bound->Call(frame);
}

}  // namespace jaxops
