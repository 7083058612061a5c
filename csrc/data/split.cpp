#include "data/split.h"

#include <algorithm>
#include <stdexcept>
#include <unordered_map>
#include <unordered_set>
#include <utility>

namespace tinsmith::data {
namespace {

using Group = std::span<const StoredRow>;
using Copies = std::unordered_map<std::uint64_t, std::uint64_t>;  // by digest

constexpr std::size_t kRowsBetweenReleases = std::size_t{1} << 16U;
// Sampled beyond what the limit could take, to stand in for those that have too many copies.
constexpr std::uint64_t kSpareSamples = 1024;

Group group_of(const Store& store, std::uint64_t number) {
  return std::ranges::equal_range(store.rows(), number, {}, &StoredRow::group);
}

std::uint64_t digest_of(Group group) {
  Digest digest;
  for (const StoredRow& row : group) digest.add(row.digest);
  return digest.halves[0];
}

std::size_t place_of(const Store& store, const StoredRow& row) {
  return static_cast<std::size_t>(&row - store.rows().data());
}

std::uint64_t tokens_in(const Store& store, Group group) {
  std::uint64_t tokens = 0;
  for (const StoredRow& row : group) tokens += store.length(place_of(store, row));
  return tokens;
}

// Of the store's first `rows`.
template <typename Visit>
void for_each_group(const Store& store, std::size_t rows, Visit visit) {
  for (Group rest = store.rows().first(rows); !rest.empty();) {
    const auto end = std::ranges::find_if(rest, [&](const StoredRow& row) { return row.group != rest.front().group; });
    visit(take_first(rest, end - rest.begin()));
    if (rest.size() % kRowsBetweenReleases == 0) store.release_pages();
  }
}

// Different groups among the `count` from `first` on, in an order that looks random.
std::vector<Group> sample_groups(const Store& store, std::uint64_t first, std::uint64_t count, HeldOutLimit limit) {
  const std::uint64_t wanted = std::min({limit.groups, limit.tokens, count});
  std::unordered_set<std::uint64_t> numbers;
  std::vector<Group> sampled;
  for (std::uint64_t attempt = 0; sampled.size() < std::min(wanted + kSpareSamples, count); ++attempt) {
    const std::uint64_t number = first + scramble(attempt) % count;
    if (!numbers.insert(number).second) continue;
    sampled.push_back(group_of(store, number));
    store.release_pages();
  }
  return sampled;
}

// How often each of `sampled` stands in the store's first `rows`.
Copies copies_of(const Store& store, std::span<const Group> sampled, std::size_t rows) {
  Copies copies;
  for (const Group group : sampled) {
    copies.emplace(digest_of(group), 0);
    store.release_pages();
  }
  for_each_group(store, rows, [&](Group group) {
    if (const auto found = copies.find(digest_of(group)); found != copies.end()) ++found->second;
  });
  return copies;
}

}  // namespace

Split::Split(const Store& store, HeldOutLimit limit) : fingerprint_(store.header().content) {
  const std::uint64_t groups = store.header().groups - store.header().evaluation_groups;
  const auto end = std::ranges::lower_bound(store.rows(), groups, {}, &StoredRow::group);
  training_rows_ = static_cast<std::size_t>(end - store.rows().begin());
  if (limit.groups > 0 && limit.tokens > 0 && groups > 0) {
    store.header().evaluation_groups > 0 ? sample_from_evaluation(store, limit) : sample_from_training(store, limit);
  }
  std::ranges::sort(held_out_);
  for (const std::size_t row : held_out_) {
    if (row < training_rows_) trained_before_.push_back(row - trained_before_.size());
    fingerprint_.add(row);
  }
  // Rows of like length share a batch and so need little padding; their order changes no score.
  std::ranges::sort(held_out_, {}, [&](std::size_t row) { return std::pair(store.length(row), row); });
  measure(store);
  store.release_pages();
}

void Split::sample_from_training(const Store& store, HeldOutLimit limit) {
  const std::uint64_t all = store.header().groups;
  const std::vector<Group> sampled = sample_groups(store, 0, all, limit);
  const Copies copies = copies_of(store, sampled, training_rows_);
  std::unordered_set<std::uint64_t> chosen;
  std::uint64_t groups = 0;
  std::uint64_t tokens = 0;
  for (const Group group : sampled) {
    if (groups >= limit.groups || tokens >= limit.tokens) break;
    const std::uint64_t digest = digest_of(group);
    const std::uint64_t count = copies.at(digest);
    if (groups + count > std::min(limit.groups, all - 1) || !chosen.insert(digest).second) continue;
    groups += count;
    tokens += count * tokens_in(store, group);
    store.release_pages();
  }
  if (chosen.empty()) {  // each has more copies than the limit allows
    const auto rarest =
        std::ranges::min_element(copies, {}, [](auto each) { return std::pair(each.second, each.first); });
    if (rarest->second < all) chosen.insert(rarest->first);
  }
  for_each_group(store, training_rows_, [&](Group group) {
    if (chosen.contains(digest_of(group))) hold_out(store, group);
  });
}

void Split::sample_from_evaluation(const Store& store, HeldOutLimit limit) {
  const std::uint64_t count = store.header().evaluation_groups;
  const std::vector<Group> sampled = sample_groups(store, store.header().groups - count, count, limit);
  const Copies copies = copies_of(store, sampled, training_rows_);
  std::uint64_t tokens = 0;
  for (const Group group : sampled) {
    if (held_out_groups_ >= limit.groups || tokens >= limit.tokens) break;
    if (copies.at(digest_of(group)) > 0) {
      ++repeated_groups_;
      continue;
    }
    hold_out(store, group);
    tokens += tokens_in(store, group);
  }
}

void Split::hold_out(const Store& store, Group group) {
  for (const StoredRow& row : group) held_out_.push_back(place_of(store, row));
  ++held_out_groups_;
}

void Split::measure(const Store& store) {
  for (const Part part : {Part::kTrain, Part::kHeldOut}) {
    std::size_t& longest = longest_[static_cast<std::size_t>(part)];
    for (std::size_t index = 0; index < size(part); ++index) {
      longest = std::max(longest, store.length(row(part, index)));
      if (index % kRowsBetweenReleases == 0) store.release_pages();
    }
  }
}

std::size_t Split::size(Part part) const {
  return part == Part::kHeldOut ? held_out_.size() : training_rows_ - trained_before_.size();
}

std::size_t Split::row(Part part, std::size_t index) const {
  if (index >= size(part)) throw std::out_of_range("tinsmith token store: an index names no row");
  if (part == Part::kHeldOut) return held_out_[index];
  return index + static_cast<std::size_t>(std::ranges::upper_bound(trained_before_, index) - trained_before_.begin());
}

}  // namespace tinsmith::data
