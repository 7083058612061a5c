// Shuffles, reductions and matrices, and lanes that fail to meet at them.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

#include "harness.h"

namespace tinsmith::emulator {
namespace {

// Small whole numbers, whose sums and products are exact in any order.
Floats random_floats(std::size_t count, unsigned seed) {
  std::mt19937 random(seed);
  Floats values(count);
  for (float& value : values) value = static_cast<float>(random() % 41) - 20;
  return values;
}

TEST(Simd, FunctionsMatchPlainLoops) {
  Kernel kernel("device float* out [[buffer(0)]], device const float* in [[buffer(1)]]", R"(
    const float x = in[index];
    const float results[] = {
        simd_sum(x), simd_max(x), simd_min(x), float(simd_sum(int(x))), float(simd_max(int(x))),
        float(simd_min(short(x))), float(simd_max(uint(int(x))) >> 31), simd_shuffle(x, (local * 3) % 32),
        simd_shuffle_xor(float2(0, x), 5).y, float(simd_broadcast(half(x), 7)), simd_shuffle_up(x, 3),
        simd_shuffle_down(x, 3), simd_prefix_inclusive_sum(x), simd_prefix_exclusive_sum(x),
        float(simd_any(local == 40)), float(simd_all(local != 40))};
    for (uint i = 0; i < 16; ++i) out[16 * index + i] = results[i];)");
  Floats in = random_floats(64, 3);
  Floats out(in.size() * 16);
  kernel.run({64}, {64}, {view(out), view(in)});
  Floats expected;
  for (std::size_t thread = 0; thread < in.size(); ++thread) {
    const std::size_t lane = thread % 32;
    const std::span<float> x = std::span(in).subspan(thread - lane, 32);
    const auto sum = [&](std::size_t count) { return std::accumulate(x.data(), x.data() + count, 0.0F); };
    const auto [least, greatest] = std::ranges::minmax(x);
    expected.insert(expected.end(),
                    {sum(32), greatest, least, sum(32), greatest, least, float(least < 0), x[lane * 3 % 32],
                     x[lane ^ 5], x[7], x[lane < 3 ? lane : lane - 3], x[lane > 28 ? lane : lane + 3], sum(lane + 1),
                     sum(lane), float(thread >= 32), float(thread < 32)});
  }
  EXPECT_EQ(out, expected);
}

// This is how a launch that counts groups in place of threads shows itself.
TEST(Simd, AnAbsentLaneGivesPoison) {
  Kernel kernel("device float* out [[buffer(0)]]", "out[index] = simd_shuffle_xor(1.0f, 2);");
  Floats out(3);
  kernel.run({3}, {32}, {view(out)});
  EXPECT_EQ(out[0], 1.0F);
  EXPECT_TRUE(std::isnan(out[1]));
}

TEST(Divergence, IsRefusedAtBarriersAndSimdFunctions) {
  Kernel kernel("device uint* out [[buffer(0)]], constant uint& fault [[buffer(1)]]", R"(
    if (fault == 1 && local == 5) return;
    if (fault == 2 && local >= 32) return;
    if (fault == 3 && local >= 32) {
      wait();
      out[index] = 1;
    } else {
      out[index] = 2;
      wait();
    }
    if (fault != 4 || local % 2 == 0) out[index] = simd_sum(local);
    for (uint turn = fault == 5 ? local / 32 : 0; turn < 2; ++turn) wait();)",
                "inline void wait() { threadgroup_barrier(mem_flags::mem_threadgroup); }");
  const auto run = [&](std::uint32_t fault) {
    Words out(64);
    Words argument = {fault};
    kernel.run({64}, {64}, {view(out), view(argument)});
    return out[0];
  };
  EXPECT_REFUSED(run(1), "thread 5 (SIMD group 0, lane 5): returned while thread 0");
  EXPECT_REFUSED(run(2), "thread 32 (SIMD group 1, lane 0): returned while thread 0");
  EXPECT_REFUSED(run(3), "waits at a different threadgroup_barrier");
  EXPECT_REFUSED(run(4), "waits at a different simd_sum");
  EXPECT_REFUSED(run(5), "returned while thread 0 (SIMD group 0, lane 0) waits at a threadgroup_barrier");
  EXPECT_EQ(run(0), 31U * 32 / 2);
}

TEST(Divergence, IsFineBetweenMeetingsAndBetweenSimdGroups) {
  Kernel kernel("device uint* out [[buffer(0)]]", R"(
    const bool odd = local % 2 == 1;
    uint value = 0;
    if (odd) value = out[index];
    for (uint turn = 0; turn <= local / 32; ++turn) {
      if (odd) out[index] += 1;
      value = simd_shuffle_xor(value, 1);
      if (odd) out[index] += 1;
    }
    if (local >= 64) return;
    out[index] += simd_sum(value);)");
  Words out(96, 1);
  kernel.run({96}, {96}, {view(out)});
  EXPECT_EQ((Words{out[0], out[1], out[32], out[33], out[64], out[65]}), (Words{17, 19, 17, 21, 1, 7}));
}

class Matrices : public testing::Test {
 protected:
  static constexpr std::string_view kParameters =
      "device float* out [[buffer(0)]], device const float* a [[buffer(1)]], device const float* b [[buffer(2)]]";

  Floats run(Kernel& kernel, std::uint64_t threads = 32) {
    Floats out(64);
    kernel.run({threads}, {32}, {view(out), view(a_), view(b_)});
    return out;
  }

  // Fills the matrices by lane, with `place` setting the lane's `row` and `column`.
  static Kernel by_lane(const std::string& place) {
    return {kParameters, place + R"(
      simdgroup_half8x8 left, right;
      simdgroup_float8x8 sum;
      for (uint i = 0; i < 2; ++i) {
        left.thread_elements()[i] = half(a[8 * row + column + i]);
        right.thread_elements()[i] = half(b[8 * row + column + i]);
        sum.thread_elements()[i] = row == column + i;
      }
      simdgroup_multiply_accumulate(sum, left, right, sum);
      for (uint i = 0; i < 2; ++i) out[8 * row + column + i] = sum.thread_elements()[i];)"};
  }

  [[nodiscard]] Floats product_plus_identity(bool transpose_b) const {
    Floats result(64);
    for (std::size_t row = 0; row < 8; ++row) {
      result[9 * row] = 1;
      for (std::size_t column = 0; column < 8; ++column) {
        for (std::size_t k = 0; k < 8; ++k) {
          result[8 * row + column] += a_[8 * row + k] * b_[transpose_b ? 8 * column + k : 8 * k + column];
        }
      }
    }
    return result;
  }

  Floats a_ = random_floats(64, 4);
  Floats b_ = random_floats(64, 5);
};

TEST_F(Matrices, HaveApplesLayoutAndNotCudas) {
  Kernel apple = by_lane("uint row = local / 16 * 4 + local / 2 % 4, column = local / 8 % 2 * 4 + local % 2 * 2;");
  Kernel cuda = by_lane("uint row = local / 4, column = local % 4 * 2;");
  EXPECT_EQ(run(apple), product_plus_identity(false));
  EXPECT_NE(run(cuda), product_plus_identity(false));
  EXPECT_REFUSED(run(apple, 31), "a matmul needs 32 lanes, and has 31");
}

TEST_F(Matrices, LoadAndStoreWithStrideOriginAndTranspose) {
  Kernel kernel(kParameters, R"(
    threadgroup float tile[10][12];
    simdgroup_float8x8 left, right, sum(1.0f);
    simdgroup_load(left, a);
    simdgroup_load(right, b);
    simdgroup_store(right, &tile[0][0], 12, ulong2(3, 2));
    simdgroup_barrier(mem_flags::mem_threadgroup);
    simdgroup_load(right, &tile[2][3], 12, 0, true);
    simdgroup_multiply_accumulate(sum, left, right, sum);
    simdgroup_store(sum, out);)");
  EXPECT_EQ(run(kernel), product_plus_identity(true));
}

TEST_F(Matrices, StartAsPoison) {
  Kernel kernel(kParameters, "simdgroup_float8x8 unset; simdgroup_store(unset, out);");
  EXPECT_TRUE(std::ranges::all_of(run(kernel), [](float value) { return std::isnan(value); }));
}

}  // namespace
}  // namespace tinsmith::emulator
