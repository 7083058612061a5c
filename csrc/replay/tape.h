// A recorded pass: the calls that compute, in order, with their views resolved. It knows nothing of torch.
//
// src/tinsmith/replay/encoding.py writes one as words. Each struct below stands there field by field, up to those that
// are marked as derived, and each list after its length.
#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <vector>

#include "replay/layout.h"

namespace tinsmith::replay {

// A tensor that is given, is constant, or is returned by a call.
struct Buffer {
  std::size_t like = 0;  // the constant that has its dtype and its device
  Word element_size = 1;
  bool is_shared = false;  // with a buffer of another dtype
  Layout layout;
  std::optional<std::size_t> donor;  // derived: a spent buffer whose memory it takes over

  [[nodiscard]] Word bytes() const { return layout.span() * element_size; }
};

// Some elements of a buffer.
struct View {
  std::size_t buffer = 0;
  Word offset = 0;  // from the buffer's first
  Layout layout;
};

// An argument of a call.
struct Value {
  enum class Kind {
    kWord,  // an int, a bool, the bits of a float, or 0 for an optional that is absent
    kView,
    kText,
    kDtypeOf,   // a constant
    kDeviceOf,  // likewise
    kStrided,
    kMemoryFormat,  // contiguous, preserve, channels last, the same in 3-D
    kPresent,       // an optional, which is the only item
    kList,
    kCount,
  };

  Kind kind = Kind::kWord;
  Word word = 0;
  std::vector<Value> items;
};

struct Call {
  enum class Kind {
    kDispatch,      // through torch's dispatcher; each result is a tensor
    kDispatchList,  // the one result is a list of tensors
    kDispatchWord,  // the one result is a number, which shapes alone decide
    kAllocate,
    // The dispatcher's stable interface takes no Scalar, so the usual calls that have one go by functions of their own.
    kAdd,    // left, right, alpha
    kAddmm,  // addend, left, right, beta, alpha; then the output, unless that is a result
    kMm,     // left, right; then likewise
    kBmm,
    kPython,  // all others
    kCount,
  };
  static constexpr Word kDropped = -1;

  Kind kind = Kind::kDispatch;
  std::size_t name = 0;  // both are texts
  std::size_t overload = 0;
  std::vector<Value> arguments;
  std::vector<std::size_t> views;  // all that it reads or writes, as Python takes them
  std::vector<Word> results;       // buffers, or kDropped
  std::vector<std::size_t> spent;  // derived: the buffers that nothing needs after it, not even as donors

  // Whether the player makes its result, and not torch.
  [[nodiscard]] bool allocates() const {
    return !results.empty() &&
           (kind == Kind::kAllocate || kind == Kind::kAddmm || kind == Kind::kMm || kind == Kind::kBmm);
  }
};

// The buffers are the inputs, then the constants, then the results.
struct Tape {
  std::size_t inputs = 0;
  std::vector<Buffer> buffers;
  std::vector<View> views;
  std::vector<Call> calls;
  std::vector<std::size_t> outputs;  // views
  Word peak_bytes = 0;               // derived: the most that its results hold at once
};

// Throws std::invalid_argument unless every index names something, every view lies within its buffer, and every buffer
// is made once, before it is used.
Tape read_tape(Words words, std::size_t texts, std::size_t constants);

}  // namespace tinsmith::replay
