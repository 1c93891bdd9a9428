// The FFI targets of RoIAlign.
#include "core/ffi/handler.h"

#include "core/ffi/limits.h"
#include "sampling/roi_align/params.h"

namespace jaxops::sampling {
namespace {

constexpr int kMaxSamplingRatio = 1024;  // also in sampling/roi_arguments.py
constexpr std::string_view kFeatures[kMaxLevels] = {"level0", "level1", "level2", "level3",
                                                    "level4", "level5", "level6", "level7"};
constexpr std::string_view kGradients[kMaxLevels] = {
    "d_level0", "d_level1", "d_level2", "d_level3", "d_level4", "d_level5", "d_level6", "d_level7"};

Call::Names after(const std::string_view (&levels)[kMaxLevels], const Call::Names& others) {
  Call::Names names(levels, levels + kMaxLevels);
  for (std::string_view name : others) names.push_back(name);
  return names;
}

// `crops` is the result, or its cotangent.
RoiParams read_params(const Call& call, const Buffer& crops) {
  const Shape shape = crops.item_shape(4);
  const DType dtype = crops.float_dtype();
  RoiParams p{};
  p.items = call.items();
  p.rois = checked_count("RoIs", {shape[0]});
  p.bins_y = checked_side("a side of a crop", shape[1]);
  p.bins_x = checked_side("a side of a crop", shape[2]);
  p.channels = checked_side("the number of channels", shape[3]);
  checked_count("elements in a crop", {p.bins_y, p.bins_x, p.channels});
  p.y = crops.view(dtype, shape);
  p.sampling_ratio = call.attribute("sampling_ratio", 0, kMaxSamplingRatio);
  p.aligned = call.attribute("aligned", 0, 1);
  p.rotated = call.attribute("rotated", 0, 1);
  for (int l = 0; l < kMaxLevels; ++l) {
    const Buffer features = call.operand(kFeatures[l]);
    if (l > 0 && !features) continue;
    require(l == p.levels++, "a level of the pyramid is missing");
    PyramidLevel& level = p.pyramid[l];
    level.height = checked_side("a side", features.item_shape(3)[0]);
    level.width = checked_side("a side", features.item_shape(3)[1]);
    checked_count("pixels", {level.height, level.width});
    level.features = features.view(dtype, {level.height, level.width, p.channels});
    level.scale = call.real_attribute(("scale" + std::to_string(l)).c_str(), 0,
                                      std::numeric_limits<float>::max());
  }
  p.boxes = call.operand("boxes").view(accumulator(dtype), {p.rois, p.box_numbers()});
  p.level_of = call.operand("levels").optional_view(DType::kInt32, {p.rois});
  p.mask = call.operand("mask").optional_view(DType::kBool, {p.rois});
  return p;
}

void roi_align_fwd(const Device& device, Call& call) {
  call.declare(after(kFeatures, {"boxes", "levels", "mask"}), {"y"});
  const RoiParams p = read_params(call, call.result("y"));
  if (p.items > 0 && p.rois > 0) crop_rois(device, p);
}

void roi_align_bwd(const Device& device, Call& call) {
  call.declare(after(kFeatures, {"boxes", "levels", "mask", "cotangent"}),
               after(kGradients, {"d_boxes"}));
  RoiParams p = read_params(call, call.operand("cotangent"));
  const DType working = accumulator(call.operand("cotangent").dtype());
  p.d_boxes = call.result("d_boxes").optional_view(working, {p.rois, p.box_numbers()});
  const bool resum = call.attribute("resum", 0, 1);
  require(!resum || working == DType::kFloat32,
          "only float32 gradients can be summed again in float64");
  bool has_feature_gradients = false;
  for (int l = 0; l < kMaxLevels; ++l) {
    const Buffer gradient = call.result(kGradients[l]);
    if (!gradient) continue;
    p.pyramid[l].d_features = gradient.view(working, call.operand(kFeatures[l]).item_shape());
    device.zero(p.pyramid[l].d_features.data, gradient.bytes());
    has_feature_gradients = true;
  }
  if (p.items == 0 || p.rois == 0) return;
  if (has_feature_gradients) {
    resum ? scatter_feature_gradients_with_resum(device, p, call)
          : scatter_feature_gradients(device, p);
  }
  if (p.d_boxes) box_gradients(device, p);
}

JAXOPS_TARGET("jaxops_roi_align_fwd_v1", roi_align_fwd);
JAXOPS_TARGET("jaxops_roi_align_bwd_v1", roi_align_bwd);

}  // namespace
}  // namespace jaxops::sampling
