// What the ops ask of a device, at sizes that no test could allocate, and what they refuse.
#include <gtest/gtest.h>

#include <cstring>
#include <deque>
#include <set>
#include <tuple>

#include "core/quantize.h"
#include "core/update.h"
#include "dispatch/registry.h"
#include "gpu/entry.h"
#include "gpu/kernels/update_shape.h"
#include "gpu/source.h"

namespace tinsmith::ops {
namespace {

using std::int64_t;
using Integers = std::vector<int64_t>;
using Tensors = std::vector<Tensor>;

// A device that only records, and tensors without memory.
class LaunchPlan : public ::testing::Test, public Device {
 protected:
  [[nodiscard]] Dialect dialect() const override { return Dialect::kMetal; }

  Tensor tensor(Dtype dtype, u64 element_size, const Integers& sizes) {
    Tensor result{.sizes = shapes_.emplace_back(sizes),
                  .strides = {},
                  .numel = 1,
                  .dtype = dtype,
                  .element_size = element_size,
                  .handle = this};
    Integers& strides = shapes_.emplace_back(sizes.size());
    for (std::size_t axis = sizes.size(); axis-- > 0; result.numel *= sizes[axis]) strides[axis] = result.numel;
    result.strides = strides;
    return result;
  }
  Tensor bf16(const Integers& sizes) { return tensor(Dtype::kBFloat16, 2, sizes); }
  Tensor bytes(u64 count) { return tensor(Dtype::kUint8, 1, {static_cast<int64_t>(count)}); }

  void call(const char* op, const std::vector<Argument>& arguments) {
    batches.clear();
    registry().op(op).call({op, this, threads()}, arguments);
  }

  // A step with 8-bit state.
  void adam(const Tensors& weights, const Tensors& gradients) {
    Tensors codes, headers;
    for (const Tensor& weight : weights) {
      codes.push_back(bytes(state_bytes(weight.numel, 8, 2).first));
      headers.push_back(bytes(state_bytes(weight.numel, 8, 2).second));
    }
    const Integers ones(weights.size(), 1);
    call("adam", {weights, gradients, codes, headers, bytes(4), ones, ones, int64_t{8}, 1e-3, 0.9, 0.99, 1e-8, 0.0,
                  true, 1.0, int64_t{0}, int64_t{0}, Integers{}, Integers{}});
  }

  template <class Item>
  Item item(std::size_t batch, std::size_t index) {
    Item result{};
    std::memcpy(&result, batches.at(batch).item(index).data(), sizeof result);
    return result;
  }

  // Of one batch, whose items all begin with a RowSlice.
  void expect_sliced(u64 rows, u64 row_size) {
    ASSERT_EQ(batches.size(), 1U);
    u64 covered = 0;
    for (std::size_t index = 0; index < batches[0].size(); ++index) {
      const auto slice = item<RowSlice>(0, index);
      EXPECT_EQ(slice.first, covered);
      EXPECT_LE(slice.count * row_size, kSliceElements);
      covered += slice.count;
    }
    EXPECT_EQ(covered, rows);
  }

  std::vector<Batch> batches;

 private:
  void enqueue(const Kernel& /*kernel*/, const Batch& batch) override { batches.push_back(batch); }

  std::deque<Integers> shapes_;
};

TEST_F(LaunchPlan, SlicesCoverAHugeTensorOnce) {
  const u64 count = (u64{1} << 32) + 1;
  const Tensors tensors = {bf16({0}), bf16({count})};
  adam(tensors, tensors);
  ASSERT_EQ(batches.size(), 1U);
  u64 covered = 0;
  for (std::size_t index = 0; index < batches[0].size(); ++index) {
    const u64 elements = u64{batches[0].groups(index)} * kUpdateTile;
    EXPECT_EQ(item<UpdateItem>(0, index).start, covered);
    EXPECT_LE(elements, kSliceElements);
    covered += elements;
  }
  EXPECT_EQ(covered, count - 1 + kUpdateTile);
}

TEST_F(LaunchPlan, OnlyAlignedContiguousTensorsAreWide) {
  const Integers transposed = {1, 64};
  Tensors weights(3, bf16({64, 64})), gradients = weights;
  weights[1].address = 6;
  gradients[2].strides = transposed;
  gradients[2].contiguous = false;
  adam(weights, gradients);
  ASSERT_EQ(batches.size(), 2U);
  EXPECT_EQ(item<UpdateItem>(0, 0).wide, kWideWeights | kWideGradients);
  EXPECT_EQ(item<UpdateItem>(0, 1).wide, kWideGradients);
  EXPECT_EQ(item<UpdateItem>(1, 0).wide, kWideWeights);
}

TEST_F(LaunchPlan, SlicesCoverAHugeQuantizedWeightOnce) {
  const int64_t bits = kNf4Bits, rows = 300001, columns = 16384;
  const Tensor weight = bytes(quantized_weight(bits, rows, columns).bytes());
  call("quantize_kernel", {bf16({rows, columns}), weight, bits, rows, columns, int64_t{0}});
  expect_sliced(rows * columns / kWeightBlock, kWeightBlock);
  call("dequantize_kernel", {weight, bf16({rows, 4096}), bits, rows, columns, int64_t{0}, int64_t{128}});
  expect_sliced(rows, 4096);
  const Tensors none = {bf16({0})};
  for (const auto& [tokens, passes] : {std::pair<int64_t, u64>{2, 2}, {8, 1}, {16, 2}}) {
    call("quantized_matmul_kernel",
         {bf16({tokens, columns}), Tensors{weight}, none, none, none, Tensors{bf16({tokens, rows})}, bits});
    expect_sliced(rows, passes * columns);
  }
}

TEST_F(LaunchPlan, ATensorThatAKernelWouldLeaveIsRefused) {
  const Integers transposed = {1, 4};
  const Tensor sound = bf16({4, 8});
  Tensors outputs = {
      bf16({3, 8}), bf16({8, 4}), tensor(Dtype::kFloat16, 2, {4, 8}), tensor(Dtype::kOther, 2, {4, 8}), sound,
      sound,        sound};
  outputs[4].on_target = false;
  outputs[5].handle = nullptr;
  outputs[6].strides = transposed;
  outputs[6].contiguous = false;
  const std::optional<Tensor> none;
  for (const Tensor& output : outputs) {
    EXPECT_THROW(call("glu_kernel", {sound, sound, none, output, none, false}), std::invalid_argument);
    EXPECT_TRUE(batches.empty());
  }
  call("glu_kernel", {sound, sound, none, sound, none, false});
  EXPECT_EQ(batches.size(), 1U);
}

TEST(Registry, EveryKernelKeepsToMetalsLimits) {
  std::set<std::string> names;
  for (const Kernel& kernel : registry().kernels(Dialect::kMetal)) {
    const std::string source = kernel_source(kernel, Dialect::kMetal);
    EXPECT_TRUE(names.insert(kernel.name).second) << kernel.name;
    EXPECT_EQ(source.find("#include \""), std::string::npos) << kernel.name;
    EXPECT_TRUE(kernel.threads > 0 && kernel.threads <= 256 && kernel.threads % 32 == 0) << kernel.name;
    EXPECT_LE(kernel.slots.size() + 2, 31U) << kernel.name;
    EXPECT_LE(kernel.shared.bytes, 4096U) << kernel.name;
  }
  EXPECT_FALSE(names.empty());
}

TEST(Registry, EveryTableFitsCudasArguments) {
  for (const Kernel& kernel : registry().kernels(Dialect::kCuda)) {
    const CudaTable table = cuda_table(kernel);
    EXPECT_GE(table.capacity, 1U) << kernel.name;
    EXPECT_LE(table.ends_offset + table.capacity * sizeof(u32), kCudaArgumentBytes) << kernel.name;
  }
}

int64_t scaled_size(const Target& /*target*/, const Tensor& tensor, std::optional<int64_t> factor) {
  return tensor.numel * factor.value_or(1);
}

TEST(Registry, AFunctionMustMatchItsSchema) {
  Registry own;
  for (const char* const schema :
       {"f(Tensor x, int factor) -> int", "f(Tensor x) -> int", "f(Tensor x, int? factor) -> ()",
        "f(Tensor x, int? factor, bool other) -> int", "f(Tensor x, int? factor)"}) {
    EXPECT_THROW(own.add_op<scaled_size>(schema), std::logic_error) << schema;
  }
  own.add_op<scaled_size>("f(Tensor(a!) x, bool emulate, int? factor=None) -> int");
  EXPECT_EQ(own.op("f").emulate, 1U);
  const std::vector<Argument> arguments = {Tensor{.sizes = {}, .strides = {}, .numel = 7}, std::optional<int64_t>(3)};
  EXPECT_EQ(std::get<int64_t>(own.op("f").call({"f", nullptr, threads()}, arguments)), 21);
  EXPECT_THROW(std::ignore = own.op("g"), std::invalid_argument);
}

}  // namespace
}  // namespace tinsmith::ops
