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

StoreWriter::StoreWriter(int file, int scratch, RowLimits limits, std::optional<std::int32_t> bos)
    : body_(file, sizeof(StoreHeader)), rows_(scratch, 0), bos_(bos) {
  require(limits.example > 0 && limits.text > 0, "tinsmith token store: a row needs room for one input");
  header_.limits = limits;
}

Sample StoreWriter::within_limit(Sample example) const {
  std::size_t size = std::min<std::size_t>(example.tokens.size(), header_.limits.example + 1);
  while (size > 0 && is_picture(example.tokens[size - 1])) --size;  // a picture is whole, or absent
  return {example.tokens.first(size)};
}

std::size_t StoreWriter::add_example(Sample example, Origin origin) {
  require(!text_is_open_, "tinsmith token store: a text is still open");
  const Sample kept = within_limit(example);
  if (kept.targets() == 0) return 0;
  row_.assign(kept.tokens.begin(), kept.tokens.end());
  write_row(origin);
  return kept.targets();
}

std::size_t StoreWriter::add_judged(Sample good, Sample bad, Origin origin) {
  require(!text_is_open_, "tinsmith token store: a text is still open");
  good = within_limit(good);
  bad = within_limit(bad);
  const auto is_lost = [](Sample sample) { return !sample.tokens.empty() && sample.targets() == 0; };
  if (is_lost(good) || is_lost(bad) || std::ranges::equal(good.tokens, bad.tokens)) return 0;
  const auto append = [&](Tokens tokens) {
    if (tokens.empty()) return;
    row_.push_back(untrained(token_of(tokens.front())));  // nothing predicts it
    row_.insert(row_.end(), tokens.begin() + 1, tokens.end());
  };
  append(good.tokens);
  row_.push_back(kVerdictMark);
  append(bad.tokens);
  write_row(origin);
  return good.targets() + bad.targets();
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
    if (row_.size() <= header_.limits.text) continue;
    write_text_row();
    text_has_rows_ = true;
    if (!bos_) row_.push_back(tokens[index]);
  }
}

bool StoreWriter::end_text(std::optional<std::int32_t> closing, Origin origin) {
  if (closing && last_of_text_ && last_of_text_ != closing) add_text({&*closing, 1}, {}, origin);
  last_of_text_.reset();
  text_is_open_ = false;
  const bool has_rest = row_.size() > 1;
  if (has_rest) write_text_row();
  row_.clear();
  return std::exchange(text_has_rows_, false) || has_rest;
}

void StoreWriter::begin_evaluation() {
  end_text();
  open_record();
  is_evaluation_ = true;
}

// Each is a group of its own.
void StoreWriter::write_text_row() {
  open_record();
  write_row(text_origin_);
  open_record();
}

void StoreWriter::write_row(Origin origin) {
  if (!std::exchange(group_is_open_, true)) {
    ++header_.groups;
    if (is_evaluation_) ++header_.evaluation_groups;
  }
  std::uint64_t digest = 0;
  for (const std::int32_t marked : row_) {
    if (marked == kVerdictMark) continue;
    if (!is_picture(marked)) header_.largest_token = std::max<std::int64_t>(header_.largest_token, token_of(marked));
    digest = scramble(digest ^ static_cast<std::uint64_t>(token_of(marked)));
  }
  rows_.append(bytes_of(StoredRow{header_.tokens, header_.groups - 1, digest, origin}));
  body_.append(std::as_bytes(std::span(row_)));
  header_.content.add(header_.groups);
  header_.content.add(row_.size());
  header_.content.add(std::as_bytes(std::span(row_)));
  if (!is_evaluation_) header_.targets += Sample{row_}.targets();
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
