#include "data/store_writer.h"

#include <algorithm>
#include <stdexcept>
#include <utility>

namespace tinsmith::data {
namespace {

template <typename Value>
Bytes bytes_of(const Value& value) {
  return std::as_bytes(std::span(&value, 1));
}

void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

}  // namespace

StoreWriter::StoreWriter(int file, int scratch, std::size_t max_length, std::optional<std::int32_t> bos)
    : body_(file, sizeof(StoreHeader)), rows_(scratch, 0), bos_(bos) {
  require(max_length > 0, "tinsmith token store: a row needs room for one input");
  header_.max_length = max_length;
}

bool StoreWriter::add_example(Sample example, Origin origin, bool opens_group, bool trains_all) {
  require(!text_is_open_, "tinsmith token store: a text is still open");
  for (const std::int32_t marked :
       example.tokens.first(std::min<std::size_t>(example.tokens.size(), header_.max_length + 1))) {
    row_.push_back(trains_all ? token_of(marked) : marked);
  }
  if (row_.empty() || std::none_of(row_.begin() + 1, row_.end(), is_trained)) {
    row_.clear();
    return false;
  }
  write_row(origin, opens_group);
  return true;
}

void StoreWriter::add_text(Tokens tokens, std::span<const std::uint8_t> line_breaks, Origin origin) {
  require(line_breaks.empty() || line_breaks.size() == tokens.size(), "tinsmith token store: each token needs a count");
  require(std::ranges::all_of(tokens, is_trained), "tinsmith token store: a token is negative");
  const bool repeats_bos = !std::exchange(text_is_open_, true) && !tokens.empty() && tokens.front() == bos_;
  for (std::size_t index = repeats_bos ? 1 : 0; index < tokens.size(); ++index) {
    last_of_text_ = tokens[index];
    if (row_.empty() && bos_) row_.push_back(*bos_);
    if (row_.size() == 1) text_origin_ = origin;
    row_.push_back(tokens[index]);
    if (!line_breaks.empty()) origin.line += line_breaks[index];
    if (row_.size() <= header_.max_length) continue;
    write_row(text_origin_, true);
    text_has_rows_ = true;
    if (!bos_) row_.push_back(tokens[index]);
  }
}

bool StoreWriter::end_text(std::optional<std::int32_t> closing, Origin origin) {
  if (closing && last_of_text_ && last_of_text_ != closing) add_text({&*closing, 1}, {}, origin);
  last_of_text_.reset();
  text_is_open_ = false;
  const bool has_rest = row_.size() > 1;
  if (has_rest) write_row(text_origin_, true);
  row_.clear();
  return std::exchange(text_has_rows_, false) || has_rest;
}

void StoreWriter::write_row(Origin origin, bool opens_group) {
  if (opens_group || header_.groups == 0) ++header_.groups;
  rows_.append(bytes_of(StoredRow{header_.tokens, header_.groups - 1, origin}));
  body_.append(std::as_bytes(std::span(row_)));
  header_.content.add(header_.groups);
  header_.content.add(row_.size());
  header_.content.add(std::as_bytes(std::span(row_)));
  for (const std::int32_t marked : row_) {
    header_.largest_token = std::max<std::int64_t>(header_.largest_token, token_of(marked));
  }
  header_.targets += std::count_if(row_.begin() + 1, row_.end(), is_trained);
  header_.tokens += row_.size();
  ++header_.rows;
  row_.clear();
}

void StoreWriter::finish(std::string_view summary) {
  end_text();
  body_.align();
  rows_.flush();
  for_each_block(rows_.file(), 0, [&](Bytes block) { body_.append(block); });
  body_.append(std::as_bytes(std::span(summary)));
  body_.align();
  body_.flush();
  header_.summary_bytes = summary.size();
  header_.checksum = checksum_of(body_.file(), header_);
  write_at(body_.file(), 0, bytes_of(header_));
}

Digest checksum_of(int file, const StoreHeader& header) {
  Digest checksum;
  for_each_block(file, sizeof header, [&](Bytes block) { checksum.add(block); });
  checksum.add(bytes_of(header).first(offsetof(StoreHeader, checksum)));
  return checksum;
}

}  // namespace tinsmith::data
