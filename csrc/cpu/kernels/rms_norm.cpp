// A root-mean-square normalisation over a range of bands. A row's second pass finds it in the cache.
#include "cpu/kernels/rows.h"

#include "core/reduce.h"
#include "core/rms_norm.h"

namespace tinsmith::TS_LANES {
namespace {

constexpr int kChains = 4;  // of sums, to hide the latency of the multiply-add

// `weight_sums` is null unless the weight's gradient is wanted.
template <int Type, int WeightType, bool Backward>
void normalise_row(const RmsNormCall& call, u64 row, u32* weight_sums) {
  const RmsNormShared shared = call.shared;  // a copy, which the stores cannot alias
  const auto* const inputs = elements_of<Type>(call.input) + row * shared.input_stride;
  const auto* const grad_output = Backward ? elements_of<Type>(call.gradient) + row * shared.gradient_stride : inputs;
  const auto* const weights = elements_of<WeightType>(call.weight);
  auto* const outputs = elements_of<Type>(call.output) + row * shared.width;
  const auto gain_at = [&](u64 at, u64 count)
                           TS_INLINED { return read_values<WeightType>(weights + at, count) + shared.offset; };

  NormSums chains[kChains] = {};
  each_stretch<kChains>(shared.width, [&](u64 start, u64 count) TS_INLINED {
    TS_UNROLL
    for (u64 chain = 0; chain < kChains; ++chain) {
      if (chain * kWidth >= count) break;
      const u64 at = start + chain * kWidth;
      const u64 left = count - chain * kWidth;
      const F32 pulled = Backward ? read_values<Type>(grad_output + at, left) * gain_at(at, left) : F32{};
      chains[chain] = with_element(chains[chain], read_values<Type>(inputs + at, left), pulled);
    }
  });
  NormSums sums = {};
  for (const NormSums& chain : chains) sums = {sums.squares + chain.squares, sums.products + chain.products};
  const NormScales scales = norm_scales({reduce_sum<kWidth>(sums.squares), reduce_sum<kWidth>(sums.products)}, shared);

  each_stretch(shared.width, [&](u64 at, u64 count) TS_INLINED {
    const F32 unit = read_values<Type>(inputs + at, count) * scales.inverse;
    if (!Backward) {
      write_values<Type>(outputs + at, count, unit * gain_at(at, count));
      return;
    }
    const F32 gradient = read_values<Type>(grad_output + at, count);
    write_values<Type>(outputs + at, count, norm_gradient(unit, gradient * gain_at(at, count), scales));
    if (weight_sums != nullptr) {
      write_values<kFloat32>(weight_sums + at, count,
                             fused(gradient, unit, read_values<kFloat32>(weight_sums + at, count)));
    }
  });
}

}  // namespace

template <>
void cpu_kernel(const RmsNormCall& call, u64 begin, u64 end) {
  const RmsNormShared& shared = call.shared;
  with_types(call.input.type, call.weight.type, [&]<int Type, int WeightType>() {
    for (u64 band = begin; band < end; ++band) {
      u32* const sums = shared.sums_wanted != 0 ? elements_of<kFloat32>(call.sums) + band * shared.width : nullptr;
      if (sums != nullptr) std::memset(sums, 0, shared.width * sizeof *sums);
      for (u64 row = band * shared.band_rows; row < (band + 1) * shared.band_rows && row < shared.rows; ++row) {
        if (call.gradient.count != 0) {
          normalise_row<Type, WeightType, true>(call, row, sums);
        } else {
          normalise_row<Type, WeightType, false>(call, row, nullptr);
        }
      }
    }
  });
}

}  // namespace tinsmith::TS_LANES
