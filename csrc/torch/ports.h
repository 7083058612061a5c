// The fixed places at which a CUDA graph of a tape takes its inputs and leaves its outputs.
//
// They lie in the arena that all graphs share, and are not owned: other graphs use the same memory for whatever they
// like. So inputs are copied in just before a launch, and outputs are copied out just after it.
#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <vector>

#include "torch/player.h"

namespace tinsmith::binding {

class Ports {
 public:
  static constexpr const char* kClosed = "the graph has been closed";

  // Plays the tape, while the stream is being captured. The first `moving` inputs get places of their own. The graph
  // reads the others, which are weights, where they are.
  Ports(std::shared_ptr<const Player> player, std::span<const AtenTensorHandle> inputs, std::size_t moving);

  void copy_in(std::span<const AtenTensorHandle> moving) const;
  [[nodiscard]] std::vector<Owned> copy_out() const;

 private:
  std::shared_ptr<const Player> player_;
  std::vector<Owned> inputs_;  // each is flat, and has its tensor's gaps too
  std::vector<Owned> outputs_;
};

}  // namespace tinsmith::binding
