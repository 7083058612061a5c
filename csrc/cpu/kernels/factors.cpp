// The stages of core/factors.h. A row is read twice, the second time from the cache.
#include "cpu/kernels/rows.h"

#include "core/reduce.h"
#include "cpu/factors.h"

namespace tinsmith::TS_LANES {
namespace {

constexpr int kSumsAbreast = 4;  // so that no multiply-add waits for the one before

TS_FUNCTION F32 read_floats(const float* source, u64 count) {
  return read_values<kFloat32>(reinterpret_cast<const u32*>(source), count);
}

TS_FUNCTION void write_floats(float* target, u64 count, F32 values) {
  write_values<kFloat32>(reinterpret_cast<u32*>(target), count, values);
}

template <int Type, bool Guards>
TS_FUNCTION F32 read_gradient(const Stored<Type>* source, u64 count) {
  return Guards ? guarded(read_values<Type>(source, count)) : read_values<Type>(source, count);
}

template <int Type, bool Guards>
F32 row_square_sum(const Stored<Type>* row, u64 width) {
  F32 sums[kSumsAbreast] = {};
  each_stretch<kSumsAbreast>(width, [&](u64 at, u64 count) TS_INLINED {
    for (u64 k = 0; k < kSumsAbreast && k * kWidth < count; ++k) {
      const F32 value = read_gradient<Type, Guards>(row + at + k * kWidth, count - k * kWidth);
      sums[k] = fused(value, value, sums[k]);
    }
  });
  return reduce_sum<kWidth>((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

template <int Type, bool Guards>
void add_row(const Stored<Type>* row, u64 width, F32 weight, float* plain, float* weighted) {
  each_stretch(width, [&](u64 at, u64 count) TS_INLINED {
    __builtin_prefetch(row + width + at);
    const F32 value = read_gradient<Type, Guards>(row + at, count);
    write_floats(plain + at, count, read_floats(plain + at, count) + value * value);
    write_floats(weighted + at, count, fused(value * value, weight, read_floats(weighted + at, count)));
  });
}

template <int Type>
void sum_strip(const cpu::FactorsStage& stage, u64 strip) {
  const FactorsItem item = stage.matrix->item;
  const u64 width = in_whole_runs(item.columns);
  auto* const means = static_cast<float*>(stage.matrix->row_means);
  float* const plain = stage.partials + item.partials_at + 2 * strip * width;
  std::memset(plain, 0, 2 * width * sizeof *plain);
  for (u64 index = strip * item.strip_rows; index < (strip + 1) * item.strip_rows && index < item.rows; ++index) {
    const Stored<Type>* const row = elements_of<Type>(stage.matrix->gradients) + index * item.columns;
    F32 sum = row_square_sum<Type, false>(row, item.columns);
    const bool guards = needs_guard(sum);
    if (guards) sum = row_square_sum<Type, true>(row, item.columns);
    const F32 mean_square = next_mean_square(splat(means[index]), sum, item.columns, stage.shared, item);
    const F32 factor = inverse_root(mean_square);
    means[index] = mean_square[0];
    stage.factors[item.factors_at + width + index] = factor[0];
    const auto add = guards ? add_row<Type, true> : add_row<Type, false>;
    add(row, item.columns, row_weight(factor, stage.shared), plain, plain + width);
  }
}

// Leaves each column's load in the place of its factor.
void total_columns(const cpu::FactorsStage& stage, u64 begin, u64 end) {
  const FactorsItem item = stage.matrix->item;
  const u64 width = in_whole_runs(item.columns);
  float* const plain = stage.partials + item.partials_at + begin;
  for (u64 part = 2; part < 2 * u64{item.end_strip}; ++part) {
    float* const totals = plain + part % 2 * width;
    each_stretch(end - begin, [&](u64 at, u64 count) TS_INLINED {
      write_floats(totals + at, count, read_floats(totals + at, count) + read_floats(plain + part * width + at, count));
    });
  }
  float* const means = static_cast<float*>(stage.matrix->column_means) + begin;
  each_stretch(end - begin, [&](u64 at, u64 count) TS_INLINED {
    const F32 mean_square =
        next_mean_square(read_floats(means + at, count), read_floats(plain + at, count), item.rows, stage.shared, item);
    write_floats(means + at, count, mean_square);
    write_floats(stage.factors + item.factors_at + begin + at, count,
                 column_load(read_floats(plain + width + at, count), mean_square, item));
  });
}

void finish(const cpu::FactorsStage& stage) {
  const FactorsItem item = stage.matrix->item;
  const auto* const means = static_cast<const float*>(stage.matrix->column_means);
  float* const factors = stage.factors + item.factors_at;
  F32 mean_squares{};
  F32 loads{};
  each_stretch(item.columns, [&](u64 at, u64 count) TS_INLINED {
    mean_squares += read_floats(means + at, count);
    loads += read_floats(factors + at, count);
  });
  const F32 common = common_factor(reduce_sum<kWidth>(mean_squares), reduce_sum<kWidth>(loads), stage.shared, item);
  each_stretch(item.columns, [&](u64 at, u64 count) TS_INLINED {
    write_floats(factors + at, count, column_factor(read_floats(means + at, count), common));
  });
}

}  // namespace

template <>
void cpu_kernel(const cpu::FactorsStage& call, u64 begin, u64 end) {
  if (call.items == cpu::FactorsStage::kColumns) {
    total_columns(call, begin, end);
  } else if (call.items == cpu::FactorsStage::kMatrix) {
    finish(call);
  } else {
    with_type(call.matrix->gradients.type, [&]<int Type>() {
      for (u64 strip = begin; strip < end; ++strip) sum_strip<Type>(call, strip);
    });
  }
}

}  // namespace tinsmith::TS_LANES
