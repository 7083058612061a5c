// Which of a model's streamed blocks the device holds, and which it will need next.
#pragma once

#include <compare>
#include <cstddef>
#include <map>
#include <optional>
#include <vector>

namespace tinsmith::disk {

enum class Pass {
  kInference,  // after which the first block comes again
  kForward,    // after which the blocks come in reverse
  kBackward,
};

struct Visit {
  std::size_t block = 0;
  Pass pass = Pass::kInference;

  auto operator<=>(const Visit&) const = default;
};

// Block i has the device's slot i % slots, so the blocks at a turn between two passes are not read again.
//
// Blocks are expected by their numbers until they have been seen to come in another order, as a UNet's do.
class BlockOrder {
 public:
  BlockOrder(std::size_t blocks, std::size_t slots);

  // Returns whether the block has to be loaded. Its slot then holds nothing until loaded().
  bool visit(Visit visit);
  void loaded();

  // Forgets what has been foreseen: the next block to load is that of the last visit.
  void restart();
  // The next block that will have to be loaded, after those that earlier calls gave.
  std::optional<std::size_t> foresee();

 private:
  struct State {
    Visit visit;
    std::vector<std::optional<std::size_t>> slots;

    std::optional<std::size_t>& slot() { return slots[visit.block % slots.size()]; }
  };

  [[nodiscard]] Visit after(Visit visit) const;

  std::size_t blocks_;
  bool has_begun_ = false;
  State now_;
  State foreseen_;
  std::map<Visit, Visit> learned_;
};

}  // namespace tinsmith::disk
