// The boundary with XLA: decodes a call frame, runs a handler, and turns its exceptions into
// errors.
#include "core/ffi/handler.h"

#include <algorithm>
#include <memory>
#include <string>

#include "core/cuda/preload.h"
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

// What XLA passes to each stage.
struct Frame {
  ffi::RemainingArgs operands;
  ffi::RemainingRets results;
  ffi::Dictionary attributes;
};

void execute(Handler* handler, const Device& device, const Frame& frame) {
  auto inputs = decode_all(frame.operands), outputs = decode_all(frame.results);
#ifdef JAXOPS_PROBES
  const probes::Isolation isolation(device, inputs, outputs);
#endif
  Call call(std::move(inputs), std::move(outputs), [&](std::string_view key) {
    const auto value = frame.attributes.get<int64_t>(key);
    require(value.has_value(), "attribute ", key, " is missing or not an int64");
    return *value;
  });
  handler(device, call);
  // A test sets this attribute to compare a handler's names and scratch parts with those of the
  // Python side. An error message is the only way for a handler to return text.
  if (frame.attributes.contains("describe")) require(false, call.describe());
#ifdef JAXOPS_PROBES
  isolation.copy_results_back();
#endif
}

// The probes allocate memory and wait for the stream, which cannot be captured.
#if defined(JAXOPS_CUDA_MODULE) && !defined(JAXOPS_PROBES)

// A hash of all that a handler chooses its kernels by: attributes, dtypes, shapes and alignments.
// It reads XLA's own structures, since decoding them takes longer than a small kernel runs.
uint64_t signature_of(const ffi::Ffi& stage, const XLA_FFI_CallFrame& frame) {
  uint64_t hash = reinterpret_cast<uintptr_t>(&stage);
  const auto add = [&](uint64_t value) {
    hash = (hash ^ value) * 0x9e3779b97f4a7c15;  // 2^64 over the golden ratio
    hash ^= hash >> 32;
  };
  const auto add_buffer = [&](const void* opaque) {
    const auto& buffer = *static_cast<const XLA_FFI_Buffer*>(opaque);
    add(buffer.dtype), add(buffer.rank), add(reinterpret_cast<uintptr_t>(buffer.data) % 16);
    std::for_each(buffer.dims, buffer.dims + buffer.rank, add);
  };
  for (int64_t i = 0; i < frame.args.size; ++i) {
    if (frame.args.types[i] == XLA_FFI_ArgType_BUFFER) add_buffer(frame.args.args[i]);
  }
  for (int64_t i = 0; i < frame.rets.size; ++i) {
    if (frame.rets.types[i] == XLA_FFI_RetType_BUFFER) add_buffer(frame.rets.rets[i]);
  }
  for (int64_t i = 0; i < frame.attrs.size; ++i) {
    if (frame.attrs.types[i] != XLA_FFI_AttrType_SCALAR) continue;
    const auto& scalar = *static_cast<const XLA_FFI_Scalar*>(frame.attrs.attrs[i]);
    if (scalar.dtype == XLA_FFI_DataType_S64) add(*static_cast<const int64_t*>(scalar.value));
  }
  return hash;
}

void initialize(Handler* handler, const Device&, const Frame& frame) {
  try {
    preload_kernels([&](const Device& recorder) { execute(handler, recorder, frame); });
  } catch (const std::invalid_argument&) {
    // A damaged call needs no kernels. The execute stage refuses it, if the program gets there.
  }
}

XLA_FFI_Error* initialize_once(const ffi::Ffi& stage, XLA_FFI_CallFrame* frame) {
  const uint64_t signature = signature_of(stage, *frame);
  if (is_preloaded(signature)) return nullptr;
  XLA_FFI_Error* const error = stage.Call(frame);
  if (!error) note_preloaded(signature);
  return error;
}

#else

void initialize(Handler*, const Device&, const Frame&) {}

XLA_FFI_Error* initialize_once(const ffi::Ffi& stage, XLA_FFI_CallFrame* frame) {
  return stage.Call(frame);
}

#endif

template <ffi::ExecutionStage kStage, auto run>
std::unique_ptr<ffi::Ffi> bind_stage(const char* name, Handler* handler) {
  auto guarded = [name, handler](ffi::CtxDecoding<Context>::Type context,
                                 ffi::RemainingArgs operands, ffi::RemainingRets results,
                                 ffi::Dictionary attributes) {
    try {
      run(handler, make_device(context), Frame{operands, results, attributes});
      return ffi::Error::Success();
    } catch (const std::invalid_argument& error) {
      return ffi::Error::InvalidArgument(std::string(name) + ": " + error.what());
    } catch (const std::exception& error) {
      return ffi::Error::Internal(std::string(name) + ": " + error.what());
    }
  };
  return ffi::Ffi::Bind<kStage>()
      .template Ctx<Context>()
      .RemainingArgs()
      .RemainingRets()
      .Attrs()
      .To(guarded, {ffi::Traits::kCmdBufferCompatible});
}

}  // namespace

struct BoundHandler {
  std::unique_ptr<ffi::Ffi> initialize, execute;
};

std::vector<Target>& targets() {
  static std::vector<Target> list;
  return list;
}

const BoundHandler* bind(const char* name, Handler* handler) {
  return new BoundHandler{bind_stage<ffi::ExecutionStage::kInitialize, initialize>(name, handler),
                          bind_stage<ffi::ExecutionStage::kExecute, execute>(name, handler)};
}

XLA_FFI_Error* invoke(const BoundHandler* bound, XLA_FFI_CallFrame* frame) {
  const bool initializes = frame->stage == XLA_FFI_ExecutionStage_INITIALIZE;
  return initializes ? initialize_once(*bound->initialize, frame) : bound->execute->Call(frame);
}

}  // namespace jaxops
