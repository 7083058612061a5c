// Compiled ahead of every shader: the calls into the emulator, and what the generated entry points need.
//
// The shader is built with the thread sanitizer's and four undefined-behaviour sanitizers' instrumentation, but with
// none of their libraries. The hooks defined here hand every load, store and fault to the emulator instead.
#pragma once

#include "abi.h"
#include "types.h"

#define TINSMITH_UNCHECKED __attribute__((noinline, no_sanitize("thread", "alignment")))
#define TINSMITH_HOOK extern "C" __attribute__((used)) TINSMITH_UNCHECKED

extern "C" __attribute__((visibility("hidden"))) const char __ehdr_start[], _end[];

namespace tinsmith_abi {

// Null while the shader's globals are being initialised.
static const Host* host;

// One use of a collective is told from another by its return address.
TINSMITH_UNCHECKED inline Word meet(Collective collective, Word first, Word second, Word third) {
  return host->meet(__builtin_return_address(0), collective, first, second, third);
}

TINSMITH_UNCHECKED inline void* buffer(unsigned slot) { return host->buffer(slot); }

TINSMITH_UNCHECKED inline unsigned builtin(Builtin which, unsigned axis) { return host->builtin(which, axis); }

TINSMITH_UNCHECKED inline void* threadgroup_variable(const char* name, unsigned number, Size size, Size alignment) {
  return host->threadgroup_variable(name, number, size, alignment);
}

TINSMITH_UNCHECKED inline void refuse_component() { host->fault(Fault::kVectorIndex, "", 0, nullptr, 0); }

inline int component(int index, int width) {
  if (index < 0 || index >= width) refuse_component();
  return index;
}

template <class T>
struct Argument {
  static T from(Builtin which) { return T(builtin(which, 0)); }
};

template <class T, int N>
struct Argument<metal::vec<T, N>> {
  static metal::vec<T, N> from(Builtin which) {
    metal::vec<T, N> value;
    for (int axis = 0; axis < N; ++axis) value[axis] = T(builtin(which, axis));
    return value;
  }
};

template <class T>
struct Argument<const T> : Argument<T> {};

template <class T>
struct Pointee {
  static constexpr Size size = sizeof(T);
  static constexpr bool writable = true;
};

template <>
struct Pointee<void> : Pointee<char> {};

template <class T>
struct Pointee<const T> : Pointee<T> {
  static constexpr bool writable = false;
};

template <class T>
struct Argument<T*> {
  static T* from(unsigned slot) { return static_cast<T*>(buffer(slot)); }
  static constexpr Parameter describe(const char* name, unsigned slot) {
    return {name, slot, Pointee<T>::writable, false, Pointee<T>::size};
  }
};

template <class T>
struct Argument<T&> {
  static T& from(unsigned slot) { return *static_cast<T*>(buffer(slot)); }
  static constexpr Parameter describe(const char* name, unsigned slot) {
    return {name, slot, Pointee<T>::writable, true, Pointee<T>::size};
  }
};

// The head of each record that the compiler passes to an undefined-behaviour handler.
struct FaultRecord {
  const char* file;
  unsigned line;
  unsigned column;
  const void* type;
  unsigned char log2_alignment;  // In a type mismatch's record only.
};

}  // namespace tinsmith_abi

#define TINSMITH_ACCESS(direction, address, size) \
  if (tinsmith_abi::host) tinsmith_abi::host->direction(address, size)

#define TINSMITH_ACCESS_HOOKS(direction, size)                                                              \
  TINSMITH_HOOK void __tsan_##direction##size(void* address) { TINSMITH_ACCESS(direction, address, size); } \
  TINSMITH_HOOK void __tsan_unaligned_##direction##size(void* address) { TINSMITH_ACCESS(direction, address, size); }

#define TINSMITH_SIZED_HOOKS(size) TINSMITH_ACCESS_HOOKS(read, size) TINSMITH_ACCESS_HOOKS(write, size)

TINSMITH_SIZED_HOOKS(1)
TINSMITH_SIZED_HOOKS(2)
TINSMITH_SIZED_HOOKS(4)
TINSMITH_SIZED_HOOKS(8)
TINSMITH_SIZED_HOOKS(16)

TINSMITH_HOOK void __tsan_init() {}
TINSMITH_HOOK void __tsan_read_range(void* address, long size) { TINSMITH_ACCESS(read, address, size); }
TINSMITH_HOOK void __tsan_write_range(void* address, long size) { TINSMITH_ACCESS(write, address, size); }

TINSMITH_HOOK void __ubsan_handle_type_mismatch_v1(void* data, void* address) {
  const auto* record = static_cast<const tinsmith_abi::FaultRecord*>(data);
  tinsmith_abi::host->fault(tinsmith_abi::Fault::kMisaligned, record->file, record->line, address,
                            1UL << record->log2_alignment);
}

TINSMITH_HOOK void __ubsan_handle_out_of_bounds(void* data, void*) {
  const auto* record = static_cast<const tinsmith_abi::FaultRecord*>(data);
  tinsmith_abi::host->fault(tinsmith_abi::Fault::kArrayIndex, record->file, record->line, nullptr, 0);
}

TINSMITH_HOOK void __ubsan_handle_divrem_overflow(void* data, void*, void*) {
  const auto* record = static_cast<const tinsmith_abi::FaultRecord*>(data);
  tinsmith_abi::host->fault(tinsmith_abi::Fault::kDivision, record->file, record->line, nullptr, 0);
}

TINSMITH_HOOK void __ubsan_handle_float_cast_overflow(void* data, void*) {
  const auto* record = static_cast<const tinsmith_abi::FaultRecord*>(data);
  tinsmith_abi::host->fault(tinsmith_abi::Fault::kFloatCast, record->file, record->line, nullptr, 0);
}
