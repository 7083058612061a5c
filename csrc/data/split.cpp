#include "data/split.h"

#include <algorithm>
#include <set>
#include <stdexcept>
#include <utility>

namespace tinsmith::data {
namespace {

constexpr std::uint64_t kGroupsForEachHeldOut = 10;
constexpr std::size_t kRowsBetweenReleases = std::size_t{1} << 16U;

}  // namespace

Split::Split(const Store& store, std::uint64_t held_out_tokens)
    : rows_(store.rows().size()), fingerprint_(store.header().content) {
  draw(store, held_out_tokens);
  std::ranges::sort(held_out_);
  for (const std::size_t row : held_out_) {
    trained_before_.push_back(row - trained_before_.size());
    fingerprint_.add(row);
  }
  // Rows of like length share a batch and so need little padding; their order changes no score.
  std::ranges::sort(held_out_, {}, [&](std::size_t row) { return std::pair(store.length(row), row); });
  measure(store);
  store.release_pages();
}

void Split::draw(const Store& store, std::uint64_t held_out_tokens) {
  const std::uint64_t groups = store.header().groups;
  const std::uint64_t most = groups > 1 ? std::max<std::uint64_t>(groups / kGroupsForEachHeldOut, 1) : 0;
  std::set<std::uint64_t> drawn;
  for (std::uint64_t attempt = 0, tokens = 0; drawn.size() < most && tokens < held_out_tokens; ++attempt) {
    const std::uint64_t group = scramble(attempt) % groups;
    if (!drawn.insert(group).second) continue;
    for (const StoredRow& row : std::ranges::equal_range(store.rows(), group, {}, &StoredRow::group)) {
      held_out_.push_back(static_cast<std::size_t>(&row - store.rows().data()));
      tokens += store.length(held_out_.back());
    }
    store.release_pages();
  }
}

void Split::measure(const Store& store) {
  for (const Part part : {Part::kTrain, Part::kHeldOut}) {
    std::size_t& longest = longest_[static_cast<std::size_t>(part)];
    for (std::size_t index = 0; index < size(part) && longest < store.header().max_length; ++index) {
      longest = std::max(longest, store.length(row(part, index)));
      if (index % kRowsBetweenReleases == 0) store.release_pages();
    }
  }
}

std::size_t Split::size(Part part) const {
  return part == Part::kHeldOut ? held_out_.size() : rows_ - held_out_.size();
}

std::size_t Split::row(Part part, std::size_t index) const {
  if (index >= size(part)) throw std::out_of_range("tinsmith token store: an index names no row");
  if (part == Part::kHeldOut) return held_out_[index];
  return index + static_cast<std::size_t>(std::ranges::upper_bound(trained_before_, index) - trained_before_.begin());
}

}  // namespace tinsmith::data
