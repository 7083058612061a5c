// How the update kernel divides a tensor among threads; the host plans its grid from these.
#pragma once

#include "core/dialect.h"

namespace tinsmith {

TS_CONSTEXPR u32 kUpdateThreads = 128;
TS_CONSTEXPR int kUpdatePerThread = 16;
TS_CONSTEXPR u32 kUpdateTile = kUpdateThreads * u32(kUpdatePerThread);

}  // namespace tinsmith
