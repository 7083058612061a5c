// The checks of a routing, which all ops on experts share.
#pragma once

#include <cstdint>

#include "core/expert_sort.h"
#include "dispatch/target.h"

namespace tinsmith::ops {

struct Routing {
  void* handle;
  RoutingShape shape;
};

inline Routing locate_routing(const Target& target, const Tensor& routing, std::int64_t experts, u64 pairs) {
  constexpr std::int64_t kMostExperts = 1 << 16;
  constexpr u64 kMostPairs = u64{1} << 30;  // kernels count them in 32 bits
  target.require(experts > 0 && experts <= kMostExperts, "the experts", "must number from 1 to 65,536");
  target.require(pairs > 0 && pairs <= kMostPairs, "the token-expert pairs", "must number from 1 to 2^30");
  const RoutingShape shape{static_cast<u32>(experts), static_cast<u32>(pairs)};
  return {target.array(routing, Dtype::kInt32, shape.experts + kExtraStarts + pairs, "the routing"), shape};
}

}  // namespace tinsmith::ops
