// When a tape's results are freed, and which of them hand their memory on in place of that.
#pragma once

#include <cstddef>

#include "replay/tape.h"

namespace tinsmith::replay {

// Fills what is derived in a tape whose first `given` buffers are not results.
//
// Throws std::invalid_argument unless each of the others is made once, before it is used.
void plan_memory(Tape& tape, std::size_t given);

}  // namespace tinsmith::replay
