// A compensated sum over a range of elements.
#include "cpu/kernels/rows.h"

#include "core/accumulate.h"

namespace tinsmith::TS_LANES {

template <>
void cpu_kernel(const AccumulateCall& call, u64 begin, u64 end) {
  auto* const totals = elements_of<kBFloat16>(call.total) + begin;
  auto* const residuals = static_cast<u8*>(call.residual) + begin;
  const auto* const terms = elements_of<kBFloat16>(call.term) + begin;
  each_stretch(end - begin, [&](u64 at, u64 count) TS_INLINED {
    // The last vector may be short. For the others these copies compile to nothing.
    Stored<kBFloat16> total[kWidth] = {};
    Stored<kBFloat16> term[kWidth] = {};
    u8 residual[kWidth] = {};
    std::memcpy(total, totals + at, count * sizeof *total);
    std::memcpy(term, terms + at, count * sizeof *term);
    std::memcpy(residual, residuals + at, count);
    const U32 sum = accumulated(load(total), load(residual), load(term));
    store(total, sum >> kResidualBits);
    store(residual, sum & 0xffU);
    std::memcpy(totals + at, total, count * sizeof *total);
    std::memcpy(residuals + at, residual, count);
  });
}

}  // namespace tinsmith::TS_LANES
