// A tape's call of one of our own ops. It goes past torch's dispatcher, and off Metal it makes no tensor.
#pragma once

#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "dispatch/registry.h"
#include "replay/tape.h"
#include "torch/owned.h"

namespace tinsmith::binding {

class KernelCall {
 public:
  // Nothing, if the call is of another op. `kinds` are those of the tape's constants. It refers to the tape.
  static std::optional<KernelCall> of(const replay::Tape& tape, const replay::Call& call, std::string_view name,
                                      std::span<const Kind> kinds);

  // `buffers` has a tensor for each of the tape's that the call uses.
  void run(std::span<const AtenTensorHandle> buffers) const;

 private:
  const ops::Op* op_ = nullptr;
  std::vector<ops::Argument> arguments_;    // whole but for the tensors' memory
  std::vector<const replay::View*> views_;  // of those tensors, in order
  Kind kind_;
  bool emulate_ = false;
};

}  // namespace tinsmith::binding
