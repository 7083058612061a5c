#include "data/store.h"

#include <cstring>
#include <string>

#include "data/store_writer.h"

namespace tinsmith::data {
namespace {

// The next section of the file.
template <typename Value>
std::span<const Value> take(Bytes& rest, std::uint64_t count) {
  if (count > rest.size() / sizeof(Value) || padded_bytes(count * sizeof(Value)) > rest.size()) {
    throw UnusableStore("the token store is cut short");
  }
  const std::span section(reinterpret_cast<const Value*>(rest.data()), count);
  rest = rest.subspan(padded_bytes(section.size_bytes()));
  return section;
}

}  // namespace

Store::Store(int file) : mapping_(file) {
  Bytes rest = mapping_.bytes();
  header_ = take<StoreHeader>(rest, 1).front();
  if (header_.magic != kStoreMagic) throw UnusableStore("this is not a token store");
  if (header_.version != kStoreVersion) {
    throw UnusableStore("the token store has format " + std::to_string(header_.version) + ", and this Tinsmith reads " +
                        std::to_string(kStoreVersion));
  }
  tokens_ = take<std::int32_t>(rest, header_.tokens);
  rows_ = take<StoredRow>(rest, header_.rows);
  const auto summary = take<char>(rest, header_.summary_bytes);
  summary_ = {summary.data(), summary.size()};
  if (!rest.empty() || checksum_of(file, header_) != header_.checksum)
    throw UnusableStore("the token store is damaged");
}

Sample Store::sample(std::size_t row) const {
  const std::uint64_t start = rows_[row].start;
  const std::uint64_t end = row + 1 < rows_.size() ? rows_[row + 1].start : tokens_.size();
  // The file was whole when it was opened, but others can write to it.
  if (end > tokens_.size() || start >= end) throw UnusableStore("the token store has changed while in use");
  return {tokens_.subspan(start, end - start)};
}

}  // namespace tinsmith::data
