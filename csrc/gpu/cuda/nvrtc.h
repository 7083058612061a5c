// Compiles CUDA source with NVRTC, which CUDA builds of torch bring. It needs no GPU.
#pragma once

#include <string>

namespace tinsmith::gpu::cuda {

inline constexpr int kHopper = 90;  // a compute capability, with instructions that no other has

// Names the library to load. The first one that loads stays in use.
void load_nvrtc(const std::string& path);

// Machine code for the compute capability (90 for an H100), or PTX if that is newer than this NVRTC; from the disk
// cache if it is there. Throws std::runtime_error with the compiler's log.
std::string compile(const std::string& source, int capability);

}  // namespace tinsmith::gpu::cuda
