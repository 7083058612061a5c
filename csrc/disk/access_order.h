// The order in which a pass is expected to use its pieces, and how far it has come.
#pragma once

#include <cstddef>
#include <cstdint>
#include <unordered_map>
#include <vector>

#include "disk/heap.h"

namespace tinsmith::disk {

// Ranges that are used together, such as some codes and their headers. The first one's offset names the piece.
using Piece = std::vector<Range>;

enum class Order {
  kExact,
  kGuessed,  // as of a backward pass: the order that the last such pass really took overrules it
};

class AccessOrder {
 public:
  void begin(std::vector<Piece> pieces, Order order);
  void end();

  // Notes a use, expected or not. Expectations go on from there, so a piece that is skipped holds nothing up.
  void visit(const Piece& piece);

  // Up to `count` pieces that should come next.
  [[nodiscard]] std::vector<const Piece*> upcoming(std::size_t count) const;

  // How many places from the last use a piece was expected, before it or after.
  [[nodiscard]] std::size_t distance(const Piece& piece) const;

 private:
  using Places = std::unordered_map<std::uint64_t, std::size_t>;

  std::vector<Piece> pieces_;
  Order order_ = Order::kExact;
  Places expected_;
  Places visited_;
  Places learned_;
  std::size_t next_ = 0;
};

}  // namespace tinsmith::disk
