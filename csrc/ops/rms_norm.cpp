// A root-mean-square normalisation: its GPU kernels' variants, their launch plan, and the checks of a call.
#include "core/rms_norm.h"

#include <bit>
#include <optional>

#include "dispatch/registry.h"
#include "gpu/rows.h"

namespace tinsmith::ops {
namespace {

constexpr u64 kPerThread = u64{kNormRuns} * kRowRun;
constexpr u64 kMostDecodedRows = 16;

Kernel rms_norm_kernel(int type, int weight_type, bool backward) {
  Kernel kernel =
      typed_kernel("rms_norm", backward ? "rms_norm_backward" : "rms_norm", {type, weight_type}, kRowThreads);
  kernel.shared = TS_STRUCT(RmsNormShared);
  kernel.item = TS_STRUCT(RmsNormItem);
  if (backward) {
    kernel.slots = {reads(type), reads(weight_type), reads(type), writes(type), {"float", true}};
    kernel.scratch = "RmsNormBackwardScratch";
    kernel.resident_groups = type == kFloat32 ? 1 : 2;
  } else {
    kernel.slots = {reads(type), reads(weight_type), writes(type)};
    kernel.scratch = "RmsNormScratch";
    kernel.resident_groups = type == kFloat32 ? 4 : 5;
  }
  return kernel;
}

void launch_rms_norm(Device& device, const RmsNormCall& call) {
  RmsNormShared shared = call.shared;
  const bool backward = call.gradient.count != 0;
  const bool wide = aligned(call.input, {shared.input_stride}) && aligned(call.gradient, {shared.gradient_stride}) &&
                    aligned(call.output, {shared.width}) && aligned(call.weight);
  // A thread waits for the weights of each of its runs in turn, which only many rows hide.
  const u64 per_thread = !backward && shared.rows <= kMostDecodedRows ? kRowRun : kPerThread;
  const u64 row_threads = std::min<u64>(kRowThreads, std::bit_ceil(divide_up(shared.width, per_thread)));
  const u64 tiles = divide_up(shared.width, row_threads * kPerThread);
  // Metal wants every slot bound, though this one is then never touched.
  void* const sums = shared.sums_wanted != 0 ? call.sums.handle : call.output.handle;
  if (shared.sums_wanted == 0) shared.band_rows = static_cast<u32>(kRowThreads / row_threads);  // one turn of the group
  const u64 count = shared.sums_wanted != 0 ? call.bands : divide_up(shared.rows, shared.band_rows);
  Batch batch(shared);
  slice_rows(count, tiles * shared.band_rows * shared.width, wide, [&](const RowSlice& bands) {
    const RmsNormItem item{bands, static_cast<u32>(row_threads), static_cast<u32>(tiles)};
    const u64 groups = bands.count * tiles;
    if (backward) {
      batch.add({call.input.handle, call.weight.handle, call.gradient.handle, call.output.handle, sums}, item, groups);
    } else {
      batch.add({call.input.handle, call.weight.handle, call.output.handle}, item, groups);
    }
  });
  device.launch(rms_norm_kernel(call.input.type, call.weight.type, backward), batch);
}

// With a gradient, this is the backward pass, and `output` is the input's gradient.
void rms_norm(const Target& target, const Tensor& input, const Tensor& weight, const std::optional<Tensor>& gradient,
              const Tensor& output, const std::optional<Tensor>& sums, double eps, double offset) {
  target.require(weight.dim() == 1 && weight.row_width() == input.row_width(), "the weight",
                 "must be as long as the input's rows");
  RmsNormCall call{.input = target.rows_like(input, input, "the input"),
                   .weight = target.contiguous_like(weight, weight, "the weight"),
                   .output = target.contiguous_like(output, input, "the output")};
  target.require(call.weight.type == call.input.type || call.weight.type == kFloat32, "the weight",
                 "must have the input's dtype, or float32");
  call.shared.rows = input.row_count();
  call.shared.width = target.axis_size(weight, 0);
  call.shared.input_stride = target.row_stride(input);
  call.shared.eps = static_cast<float>(eps);
  call.shared.offset = static_cast<float>(offset);
  if (gradient) {
    call.gradient = target.rows_like(*gradient, input, "the gradient");
    call.shared.gradient_stride = target.row_stride(*gradient);
  }
  if (sums) {
    call.sums = target.contiguous_like(*sums, *sums, "the sums");
    target.require(gradient && call.sums.type == kFloat32 && sums->row_width() == call.shared.width &&
                       call.sums.count <= call.input.count,
                   "the sums", "must be float32 rows of a backward pass, no more than the input has");
  }
  cut_into_bands(call);
  target.run(call, launch_rms_norm);
}

}  // namespace

void register_rms_norm(Registry& registry) {
  registry.add_op<rms_norm>(
      "rms_norm_kernel(Tensor input, Tensor weight, Tensor? gradient, Tensor(a!) output, Tensor(b!)? sums, float eps, "
      "float offset, bool emulate) -> ()");
  for (const auto& [type, weight_type] : kTypePairs) {
    for (const bool backward : {false, true}) registry.add_kernel(rms_norm_kernel(type, weight_type, backward));
  }
}

}  // namespace tinsmith::ops
