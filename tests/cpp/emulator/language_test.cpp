// Where Metal's language and arithmetic differ from the host's.
#include <bit>
#include <cmath>
#include <limits>
#include <random>

#include "harness.h"

namespace tinsmith::emulator {
namespace {

TEST(Language, TakesAShaderInTheShapeOfTheProjects) {
  Library library(R"metal(
    #include <metal_stdlib>
    #define UNROLL _Pragma("clang loop unroll(full)")
    #define SHARED threadgroup
    namespace example {
    constant constexpr int kGroups = 2;
    constant constexpr float kWeights[kGroups] = {1.0, 1e1};
    template <class T, int Count> struct Scratch { T sums[Count]; };
    struct Scalars { ulong count; float scale; uint padding; };
    struct Cursor {
      device const float* next;
      float take() thread { return *next++; }
    };
    template <int Count>
    inline float total(const SHARED Scratch<float, Count>& scratch, constant Scalars& scalars) {
      float sum = 0;
      UNROLL for (int i = 0; i < Count; ++i) sum += scratch.sums[i] * kWeights[i];
      return sum * scalars.scale;
    }
    }  // namespace example
    // A comment may speak of a kernel, a thread or a double.
    [[kernel]] void other(device float* out [[buffer(0)]]) { *out = -1.0f; }
    kernel void weigh(device float* __restrict buffer0 [[buffer(0)]], const device float* buffer1 [[buffer(1)]],
                      constant example::Scalars& shared [[buffer(5)]], uint group [[threadgroup_position_in_grid]],
                      uint thread_index [[thread_position_in_threadgroup]]) {
      SHARED example::Scratch<float, example::kGroups> scratch;
      example::Cursor cursor = {buffer1 + 64 * group + thread_index};
      const float sum = metal::simd_sum(64 * group + thread_index < shared.count ? cursor.take() : 0.0f);
      if (thread_index % 32 == 0) scratch.sums[thread_index / 32] = sum;
      metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);
      if (thread_index == 0) buffer0[group] = example::total(scratch, shared);
    })metal");
  Function& weigh = library.function("weigh");
  Function& other = library.function("other");
  Floats in(100, 1.0F);
  Floats out(3);
  const Words scalars = {100, 0, std::bit_cast<std::uint32_t>(0.5F), 0};
  run_command_block(weigh, [&] {
    start_encoding(weigh);
    set_buffer(weigh, 0, view(out));
    set_buffer(weigh, 1, view(in));
    set_bytes(weigh, 5, std::as_bytes(std::span(scalars)));
    dispatch(weigh, Shape{128}, Shape{64});
    start_encoding(other);
    set_buffer(other, 0, view(out, 2));
    dispatch(other, Shape{1}, Shape{32});
  });
  EXPECT_EQ(out, (Floats{(32 + 320) * 0.5F, (32 + 40) * 0.5F, -1}));
  EXPECT_REFUSED(library.function("absent"), "the shader has no kernel 'absent'");
}

TEST(Language, HasMetalsTypesAndLimits) {
  Kernel kernel("device float* values [[buffer(0)]]", R"(
    static_assert(sizeof(1.0) == 4 && sizeof(1.0h) == 2 && sizeof(0x1p3) == 4 && sizeof(0x1e) == 4, "");
    static_assert(alignof(float4) == 16 && sizeof(float3) == 16 && alignof(half2) == 4 && sizeof(long) == 8, "");
    static_assert(numeric_limits<int>::min() == INT_MIN && numeric_limits<ushort>::max() == 65535, "");
    static_assert(numeric_limits<ulong>::min() == 0 && is_same_v<conditional_t<false, int, half>, half>, "");
    const float4 x = *reinterpret_cast<device float4*>(values);
    const half2 narrow = half2(float2(x.x, x.y));
    const float4 mixed = max(-x * 2.0f + float4(float2(1, 2), float2(3, 4)), float4(-3.0f));
    values[0] = narrow.x;
    values[1] = as_type<ushort>(narrow.y);
    values[2] = dot(mixed, precise::sqrt(float4(0, 1, 4, 9)));
    values[3] = (as_type<uchar4>(0x01020304U) << 1)[3] + select(0.0f, float(numeric_limits<half>::max()), x.w > 0);)");
  Floats values = {2049, 0x1p-24F, 1, 5};
  kernel.run({1}, {32}, {view(values)});
  EXPECT_EQ(values, (Floats{2048, 1, 2 + 1 * 2 - 3 * 3, 2 + 65504}));
}

TEST(Arithmetic, FunctionsMatchDoublePrecision) {
  Kernel kernel("device float* out [[buffer(0)]], device const float* in [[buffer(1)]]", R"(
    const float x = in[index];
    const float results[] = {exp(x), exp2(x), log(x), log2(x), precise::tanh(x), precise::sin(x), precise::cos(x),
                             rsqrt(x), fast::divide(1.0f, x), fma(x, x, -x * x)};
    for (uint i = 0; i < 10; ++i) out[10 * index + i] = results[i];)");
  std::mt19937 random(6);
  Floats in(100);
  for (float& value : in) value = std::uniform_real_distribution<float>(0.01F, 10)(random);
  Floats out(10 * in.size());
  kernel.run({in.size()}, {32}, {view(out), view(in)});
  auto result = out.begin();
  for (const double x : in) {
    for (const double expected : {std::exp(x), std::exp2(x), std::log(x), std::log2(x), std::tanh(x), std::sin(x),
                                  std::cos(x), 1 / std::sqrt(x), 1 / x, x * x - static_cast<float>(x * x)}) {
      EXPECT_NEAR(*result++, expected, 2 * std::numeric_limits<float>::epsilon() * std::abs(expected)) << x;
    }
  }
}

TEST(Arithmetic, FlushesSubnormalsInTheKernelOnly) {
  Kernel kernel("device float* x [[buffer(0)]]", R"(
    x[0] = x[0] * 0.5f;
    x[2] = x[1] > 0.0f ? 1.0f : 0.0f;
    x[3] = x[1] * x[3];
    x[4] = exp2(x[4]);
    x[5] = x[1];)");
  Floats x = {0x1p-126F, 0x1p-130F, 9, 0x1p100F, -130, 9};
  kernel.run({1}, {32}, {view(x)});
  EXPECT_EQ(x, (Floats{0, 0x1p-130F, 0, 0, 0, 0x1p-130F}));
  EXPECT_REFUSED(kernel.run({1}, {32}, {view(x, 0, 5)}), "out of bounds");
  EXPECT_EQ(x[1] * 0x1p100F, 0x1p-30F);
}

TEST(Arithmetic, MaxAndMinDropNan) {
  Kernel kernel("device float* x [[buffer(0)]]", R"(
    const float own = x[index], first = simd_broadcast(own, 0);
    x[index] = max(first, 2.0f) + max(3.0f, first) + min(first, 4.0f) + min(5.0f, first) + simd_max(own);)");
  Floats x = {std::numeric_limits<float>::quiet_NaN(), 100};
  kernel.run({2}, {32}, {view(x)});
  EXPECT_EQ(x, Floats(2, 114));
}

TEST(Arithmetic, RefusesIntegerDivisionByZero) {
  Kernel kernel("device uint* x [[buffer(0)]]", "x[0] = 1000 / x[0];");
  Words x = {0};
  EXPECT_REFUSED(kernel.run({1}, {32}, {view(x)}), "integer division by zero at shader.metal:4");
}

TEST(Arithmetic, RefusesAFloatThatItsIntegerCannotHold) {
  Kernel kernel("device float* x [[buffer(0)]]", R"(x[0] = uint(x[0]);
    x[1] = int(x[1]);
    const uchar implicit = x[2];
    x[2] = implicit;
    x[3] = short(half(x[3]));
    x[4] = uint2(float2(x[4])).y;)");
  Floats x = {-0.9F, -0x1p31F, 255.9F, -32768, 0x1p31F};
  kernel.run({1}, {32}, {view(x)});
  EXPECT_EQ(x, Floats({0, -0x1p31F, 255, -32768, 0x1p31F}));

  const auto run_with = [&](std::size_t index, float value) {
    Floats values(x.size());
    values[index] = value;
    kernel.run({1}, {32}, {view(values)});
  };
  EXPECT_REFUSED(run_with(0, -1), "kernel 'test': group (0, 0, 0), thread 0 (SIMD group 0, lane 0): float cast");
  EXPECT_REFUSED(run_with(0, -1), "cannot hold, at shader.metal:4");
  EXPECT_REFUSED(run_with(1, 0x1p31F), "cannot hold, at shader.metal:5");
  EXPECT_REFUSED(run_with(1, std::numeric_limits<float>::quiet_NaN()), "cannot hold, at shader.metal:5");
  EXPECT_REFUSED(run_with(2, 256), "cannot hold, at shader.metal:6");
  EXPECT_REFUSED(run_with(3, 32768), "cannot hold, at shader.metal:8");
  EXPECT_REFUSED(run_with(4, -1), "float cast overflow");
}

TEST(Arithmetic, AnUnsetVariableIsNotZero) {
  Kernel kernel("device float* x [[buffer(0)]]", "float sums[4]; sums[index] += 1.0f; x[index] = sums[index];");
  Floats x(4);
  kernel.run({4}, {32}, {view(x)});
  for (const float value : x) EXPECT_FALSE(std::abs(value) < 1e30F) << value;
}

}  // namespace
}  // namespace tinsmith::emulator
