#include "gpu/rms_norm.h"

#include <bit>
#include <string>

#include "gpu/rows.h"

namespace tinsmith::gpu {
namespace {

constexpr u64 kPerThread = u64{kNormRuns} * kRowRun;

Kernel rms_norm_kernel(int type, int weight_type, bool backward) {
  const std::string op = backward ? "rms_norm_backward" : "rms_norm";
  const Slot read{stored_type(type), false};
  const Slot weight{stored_type(weight_type), false};
  const Slot written{stored_type(type), true};
  const Slot sums{"float", true};
  const u32 forward_groups = type == kFloat32 ? 4 : 5;
  const u32 backward_groups = type == kFloat32 ? 1 : 2;
  return {
      .op = op,
      .name = op + "_" + type_name(type) + "_" + type_name(weight_type),
      .file = "gpu/kernels/rms_norm.h",
      .body = op + "<" + std::to_string(type) + ", " + std::to_string(weight_type) + ">",
      .slots = backward ? std::vector{read, weight, read, written, sums} : std::vector{read, weight, written},
      .shared = {"RmsNormShared", sizeof(RmsNormShared)},
      .item = {"RmsNormItem", sizeof(RmsNormItem)},
      .scratch = backward ? "RmsNormBackwardScratch" : "RmsNormScratch",
      .threads = kRowThreads,
      .resident_groups = backward ? backward_groups : forward_groups,
  };
}

}  // namespace

void rms_norm(Device& device, const RmsNormCall& call) {
  RmsNormShared shared = call.shared;
  const bool backward = call.gradient.count != 0;
  const bool wide = aligned(call.input, {shared.input_stride}) && aligned(call.gradient, {shared.gradient_stride}) &&
                    aligned(call.output, {shared.width}) && aligned(call.weight);
  const u64 row_threads = std::min<u64>(kRowThreads, std::bit_ceil(divide_up(shared.width, kPerThread)));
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

std::vector<Kernel> rms_norm_kernels() {
  std::vector<Kernel> kernels;
  for (const auto& [type, weight_type] : kTypePairs) {
    kernels.insert(kernels.end(),
                   {rms_norm_kernel(type, weight_type, false), rms_norm_kernel(type, weight_type, true)});
  }
  return kernels;
}

}  // namespace tinsmith::gpu
