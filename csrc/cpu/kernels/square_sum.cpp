// The sum of (scale x)^2 over a piece of a tensor, in row-major order whatever the strides.
#include "cpu/kernels/rows.h"

#include "core/formats.h"
#include "core/reduce.h"
#include "cpu/square_sum.h"

namespace tinsmith::TS_LANES {
namespace {

constexpr int kSums = 8;  // independent chains, to hide the latency of the multiply-add
constexpr u64 kStride = u64{kSums} * kWidth;

template <int Type>
float square_sum_of(const void* tensor, u64 start, u64 end, const SquareSumShared& shared) {
  const auto* const elements = static_cast<const Stored<Type>*>(tensor);
  Stored<Type> staged[kStride];
  F32 sums[kSums] = {};
  for (; start < end; start += kStride) {
    const u64 count = end - start < kStride ? end - start : kStride;
    const bool stage = count < kStride || shared.layout.rank != 0;
    if (stage) {
      std::memset(staged, 0, sizeof staged);
      gather(staged, elements, shared.layout, start, count);
    }
    const Stored<Type>* const source = stage ? staged : elements + start;
    TS_UNROLL
    for (int k = 0; k < kSums; ++k) {
      const F32 value = widen<Type>(get(source, k)) * shared.scale;
      sums[k] = fused(value, value, sums[k]);
    }
  }
  F32 total = splat(0.0F);
  for (const F32 sum : sums) total += sum;
  return reduce_sum<kWidth>(total)[0];
}

}  // namespace

template <>
void cpu_kernel(const cpu::SquareSumPiece& call, u64 begin, u64 end) {
  with_type(call.type, [&]<int Type>() { *call.sum = square_sum_of<Type>(call.tensor, begin, end, call.shared); });
}

}  // namespace tinsmith::TS_LANES
