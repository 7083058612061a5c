#include "disk/access_order.h"

#include <algorithm>
#include <limits>
#include <map>
#include <utility>

namespace tinsmith::disk {
namespace {

constexpr std::size_t kNowhere = std::numeric_limits<std::size_t>::max();

std::uint64_t name_of(const Piece& piece) { return piece.front().offset; }

}  // namespace

void AccessOrder::begin(std::vector<Piece> pieces, Order order) {
  end();
  pieces_ = std::move(pieces);
  order_ = order;
  if (order == Order::kGuessed) {
    std::multimap<std::size_t, Piece> sorted;  // which keeps equals in their order
    for (Piece& piece : pieces_) {
      const auto found = learned_.find(name_of(piece));
      sorted.emplace(found == learned_.end() ? kNowhere : found->second, std::move(piece));
    }
    pieces_.clear();
    for (auto& [place, piece] : sorted) pieces_.push_back(std::move(piece));
  }
  for (std::size_t place = 0; place < pieces_.size(); ++place) expected_.emplace(name_of(pieces_[place]), place);
}

void AccessOrder::end() {
  if (order_ == Order::kGuessed && !visited_.empty()) learned_.swap(visited_);
  pieces_.clear();
  expected_.clear();
  visited_.clear();
  next_ = 0;
}

void AccessOrder::visit(const Piece& piece) {
  visited_.emplace(name_of(piece), visited_.size());
  if (const auto found = expected_.find(name_of(piece)); found != expected_.end()) next_ = found->second + 1;
}

std::vector<const Piece*> AccessOrder::upcoming(std::size_t count) const {
  std::vector<const Piece*> found;
  for (std::size_t place = next_; place < pieces_.size() && found.size() < count; ++place) {
    if (!visited_.contains(name_of(pieces_[place]))) found.push_back(&pieces_[place]);
  }
  return found;
}

std::size_t AccessOrder::distance(const Piece& piece) const {
  const auto found = expected_.find(name_of(piece));
  return found == expected_.end() ? kNowhere : std::max(found->second, next_) - std::min(found->second, next_);
}

}  // namespace tinsmith::disk
