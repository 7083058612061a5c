// The contract between the emulator and a compiled shader. Both sides include it, so it is C++14 without headers.
#pragma once

namespace tinsmith_abi {

using Size = decltype(sizeof(0));
using Word = __UINT64_TYPE__;

// What every lane of a SIMD group must reach together. Integers travel widened to 64 bits, floats by their bits.
enum class Collective {
  kThreadgroupBarrier,  // first: memory flags
  kSimdgroupBarrier,    // first: memory flags
  kShuffle,             // first: value; second: source lane
  kShuffleXor,          // first: value; second: mask
  kAny,
  kAll,
  kSumFloat,
  kSumInteger,
  kMaxFloat,
  kMaxInteger,
  kMinFloat,
  kMinInteger,
  kMatrixTransfer,
  kMultiplyAccumulate,  // first, second, third: the lane's two floats of a, b and c
};

constexpr unsigned kLanes = 32;

// Apple's layout of an 8 x 8 matrix: a lane holds the element at this row and column, and its right-hand neighbour.
constexpr unsigned row_of(unsigned lane) { return ((lane >> 2) & 4) + ((lane >> 1) & 3); }
constexpr unsigned column_of(unsigned lane) { return ((lane >> 1) & 4) + 2 * (lane & 1); }

constexpr Word kDeviceFence = 1;
constexpr Word kThreadgroupFence = 2;

// Spelled as Metal spells them, so that the translator can paste an attribute's name.
enum class Builtin {
  thread_position_in_grid,
  thread_position_in_threadgroup,
  threadgroup_position_in_grid,
  threads_per_grid,
  threads_per_threadgroup,
  threadgroups_per_grid,
  thread_index_in_threadgroup,
  thread_index_in_simdgroup,
  simdgroup_index_in_threadgroup,
  simdgroups_per_threadgroup,
  threads_per_simdgroup,
};

enum class Fault { kMisaligned, kArrayIndex, kVectorIndex, kDivision, kFloatCast };

// The emulator's services. One that finds a rule broken does not return.
struct Host {
  void (*read)(const void* address, Size size);
  void (*write)(const void* address, Size size);
  void (*update_atomically)(const void* address, Size size);
  void (*fault)(Fault fault, const char* file, unsigned line, const void* address, Size alignment);
  Word (*meet)(const void* site, Collective collective, Word first, Word second, Word third);
  void* (*buffer)(unsigned slot);
  unsigned (*builtin)(Builtin builtin, unsigned axis);
  void* (*threadgroup_variable)(const char* name, unsigned number, Size size, Size alignment);
};

struct Parameter {
  const char* name;
  unsigned slot;
  bool writable;
  bool reference;
  Size pointee_size;
};

// A shader exports one of these for each kernel, named tinsmith_kernel_<name>.
struct Kernel {
  void (*run)();
  const Parameter* parameters;
  unsigned parameter_count;
  const Host** host;
  const char* image_begin;  // The loaded shader, which holds its constant tables.
  const char* image_end;
};

}  // namespace tinsmith_abi
