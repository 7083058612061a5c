// What shuffles, reductions and matmuls give each lane.
#pragma once

#include <span>

#include "shader/abi.h"

namespace tinsmith::emulator {

struct Exchange {
  tinsmith_abi::Word first;
  tinsmith_abi::Word second;
  tinsmith_abi::Word third;
  tinsmith_abi::Word result;
};

// Fills in every lane's result. There are fewer than 32 lanes in the last SIMD group of a non-uniform group.
void resolve(tinsmith_abi::Collective collective, std::span<Exchange> lanes);

const char* name_of(tinsmith_abi::Collective collective);

}  // namespace tinsmith::emulator
