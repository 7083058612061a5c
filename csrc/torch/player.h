// Replays a tape through torch's stable interface, on whichever device its tensors are.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "replay/tape.h"
#include "torch/kernel_call.h"
#include "torch/owned.h"

namespace tinsmith::binding {

class Player {
 public:
  static constexpr const char* kClosed = "the tape has been closed";

  // Python knows the tape's calls by `twin` and their places.
  Player(replay::Words words, std::vector<std::string> texts, std::vector<Tensor> constants, std::int64_t twin);
  Player(const Player&) = delete;
  Player& operator=(const Player&) = delete;

  // The caller turns autograd and autocast off. It holds no memory afterwards, and may run on several threads.
  [[nodiscard]] std::vector<Owned> play(std::span<const AtenTensorHandle> inputs) const;

  // Throws std::invalid_argument unless the tensor can stand for that buffer.
  void check(AtenTensorHandle tensor, std::size_t buffer) const;

  [[nodiscard]] const replay::Tape& tape() const { return tape_; }
  [[nodiscard]] const Kind& kind(std::size_t buffer) const { return kinds_[tape_.buffers[buffer].like]; }

 private:
  class Pass;

  replay::Tape tape_;
  std::vector<std::string> texts_;
  std::vector<Tensor> constants_;
  std::vector<Kind> kinds_;                         // of the constants
  std::vector<std::optional<KernelCall>> kernels_;  // for each call
  std::int64_t twin_;
};

}  // namespace tinsmith::binding
