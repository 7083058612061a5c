// What the launch code asks of a device, at sizes that no test could allocate.
#include <gtest/gtest.h>

#include <cstring>
#include <set>

#include "gpu/catalog.h"
#include "gpu/entry.h"
#include "gpu/kernels/update_shape.h"
#include "gpu/source.h"
#include "gpu/update.h"

namespace tinsmith::gpu {
namespace {

class Recorder final : public Device {
 public:
  [[nodiscard]] Dialect dialect() const override { return Dialect::kMetal; }
  std::vector<Batch> batches;

 private:
  void enqueue(const Kernel& /*kernel*/, const Batch& batch) override { batches.push_back(batch); }
};

UpdateTensor tensor_of(u64 count) {
  const Operand operand{.count = count, .type = kBFloat16};
  return {.weights = operand, .gradients = operand, .bits = 8};
}

UpdateItem item_of(const Batch& batch, std::size_t index) {
  UpdateItem item{};
  std::memcpy(&item, batch.item(index).data(), sizeof item);
  return item;
}

TEST(LaunchPlan, SlicesCoverAHugeTensorOnce) {
  const u64 count = (u64{1} << 32) + 1;
  Recorder device;
  update(device, {.options = AdamOptions{}, .tensors = {tensor_of(0), tensor_of(count)}}, nullptr);
  ASSERT_EQ(device.batches.size(), 1U);
  u64 covered = 0;
  for (std::size_t index = 0; index < device.batches[0].size(); ++index) {
    const u64 elements = u64{device.batches[0].groups(index)} * kUpdateTile;
    EXPECT_EQ(item_of(device.batches[0], index).start, covered);
    EXPECT_LE(elements, kSliceElements);
    covered += elements;
  }
  EXPECT_EQ(covered, count - 1 + kUpdateTile);
}

TEST(LaunchPlan, OnlyAlignedContiguousTensorsAreWide) {
  UpdateCall call{.options = AdamOptions{}, .tensors = {tensor_of(4096), tensor_of(4096), tensor_of(4096)}};
  call.tensors[1].weights.address = 6;
  call.tensors[2].gradients.layout = make_layout(std::vector<std::int64_t>{64, 64}, std::vector<std::int64_t>{1, 64});
  Recorder device;
  update(device, call, nullptr);
  ASSERT_EQ(device.batches.size(), 2U);
  EXPECT_EQ(item_of(device.batches[0], 0).wide, kWideWeights | kWideGradients);
  EXPECT_EQ(item_of(device.batches[0], 1).wide, kWideGradients);
  EXPECT_EQ(item_of(device.batches[1], 0).wide, kWideWeights);
}

TEST(Catalog, EveryKernelKeepsToMetalsLimits) {
  std::set<std::string> names;
  for (const Kernel& kernel : all_kernels(Dialect::kMetal)) {
    const std::string source = kernel_source(kernel, Dialect::kMetal);
    EXPECT_TRUE(names.insert(kernel.name).second) << kernel.name;
    EXPECT_EQ(source.find("#include \""), std::string::npos) << kernel.name;
    EXPECT_TRUE(kernel.threads > 0 && kernel.threads <= 256 && kernel.threads % 32 == 0) << kernel.name;
    EXPECT_LE(kernel.slots.size() + 2, 31U) << kernel.name;
    EXPECT_LE(kernel.shared.bytes, 4096U) << kernel.name;
  }
  EXPECT_FALSE(names.empty());
}

TEST(Catalog, EveryTableFitsCudasArguments) {
  for (const Kernel& kernel : all_kernels(Dialect::kCuda)) {
    const CudaTable table = cuda_table(kernel);
    EXPECT_GE(table.capacity, 1U) << kernel.name;
    EXPECT_LE(table.ends_offset + table.capacity * sizeof(u32), kCudaArgumentBytes) << kernel.name;
  }
}

}  // namespace
}  // namespace tinsmith::gpu
