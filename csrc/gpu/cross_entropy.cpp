#include "gpu/cross_entropy.h"

#include <string>

#include "gpu/rows.h"

namespace tinsmith::gpu {
namespace {

Kernel cross_entropy_kernel(int type) {
  return {
      .op = "cross_entropy",
      .name = std::string("cross_entropy_") + type_name(type),
      .file = "gpu/kernels/cross_entropy.h",
      .body = "cross_entropy<" + std::to_string(type) + ">",
      .slots = {{stored_type(type), true},
                {stored_type(kFloat32), false},
                {"u64", false},
                {"float", false},
                {"float", true}},
      .shared = {"CrossEntropyShared", sizeof(CrossEntropyShared)},
      .item = {"RowSlice", sizeof(RowSlice)},
      .scratch = "CrossEntropyScratch",
      .threads = kRowThreads,
      .resident_groups = type == kFloat32 ? 6U : 8U,
  };
}

}  // namespace

void cross_entropy(Device& device, const CrossEntropyCall& call) {
  const u64 vocab_size = call.shared.vocab_size;
  // Metal wants every slot bound, though this one is then never touched.
  void* const bias = call.shared.biased != 0 ? call.bias.handle : call.grad_losses;
  Batch batch(call.shared);
  const bool wide = aligned(call.logits, {vocab_size}) && aligned(call.bias);
  slice_rows(call.rows, std::max<u64>(vocab_size, kRowThreads), wide, [&](const RowSlice& rows) {
    batch.add({call.logits.handle, bias, call.targets, call.grad_losses, call.losses}, rows, rows.count);
  });
  device.launch(cross_entropy_kernel(call.logits.type), batch);
}

std::vector<Kernel> cross_entropy_kernels() {
  return {cross_entropy_kernel(kFloat32), cross_entropy_kernel(kBFloat16), cross_entropy_kernel(kFloat16)};
}

}  // namespace tinsmith::gpu
