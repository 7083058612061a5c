#include "disk/block_order.h"

#include <stdexcept>

namespace tinsmith::disk {
namespace {

constexpr std::size_t kPasses = 3;

}  // namespace

BlockOrder::BlockOrder(std::size_t blocks, std::size_t slots) : blocks_(blocks) {
  if (blocks == 0 || slots == 0) throw std::invalid_argument("tinsmith: a stream needs a block and a slot");
  now_.slots.resize(slots);
  restart();
}

bool BlockOrder::visit(Visit visit) {
  if (visit.block >= blocks_) throw std::out_of_range("tinsmith: the stream has no such block");
  // A block is visited twice in a row when it is recomputed. Training and inference take turns too rarely to foresee.
  const bool same_kind = (visit.pass == Pass::kInference) == (now_.visit.pass == Pass::kInference);
  if (has_begun_ && same_kind && visit != now_.visit) learned_[now_.visit] = visit;
  has_begun_ = true;
  now_.visit = visit;
  if (now_.slot() == visit.block) return false;
  now_.slot().reset();
  return true;
}

void BlockOrder::loaded() { now_.slot() = now_.visit.block; }

void BlockOrder::restart() { foreseen_ = now_; }

std::optional<std::size_t> BlockOrder::foresee() {
  // After so many visits the way has come round, and it needs only what the slots hold.
  for (std::size_t visits = 0; visits <= kPasses * blocks_; ++visits) {
    if (foreseen_.slot() != foreseen_.visit.block) return foreseen_.slot() = foreseen_.visit.block;
    foreseen_.visit = after(foreseen_.visit);
  }
  return std::nullopt;
}

Visit BlockOrder::after(Visit visit) const {
  if (const auto found = learned_.find(visit); found != learned_.end()) return found->second;
  const auto [block, pass] = visit;
  if (pass == Pass::kBackward) return block == 0 ? Visit{block, Pass::kForward} : Visit{block - 1, pass};
  if (block + 1 < blocks_) return {block + 1, pass};
  return pass == Pass::kForward ? Visit{block, Pass::kBackward} : Visit{0, pass};
}

}  // namespace tinsmith::disk
