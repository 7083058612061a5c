#include "data/table_reader.h"

#include <algorithm>
#include <set>
#include <utility>

#include "data/errors.h"

namespace tinsmith::data {
namespace {

constexpr std::size_t kSearchedBytes = std::size_t{1} << 18U;

// The cells up to the last that holds something.
std::size_t filled_width(const Cells& cells) {
  const auto filled = [](const std::string& cell) { return cell.find_first_not_of(" \t") != std::string::npos; };
  return static_cast<std::size_t>(cells.rend() - std::find_if(cells.rbegin(), cells.rend(), filled));
}

// What Markdown puts under a header: |---|:-:|
bool is_rule(const Cells& cells) {
  const auto is_dashes = [](const std::string& cell) { return cell.find_first_not_of("-:") == std::string::npos; };
  return std::ranges::all_of(cells, is_dashes);
}

// Many programs write TSV with no quoting at all. There, a cell that opens with a quote swallows the rows after it.
bool may_be_several_rows(std::string_view typed, std::size_t width) {
  Cursor cursor(typed, true);
  std::size_t lines = 0;
  for (; cursor.peek() != Cursor::kEnd; ++lines) {
    const std::string_view line = cursor.take_line();
    if (line.starts_with('\t') || std::cmp_not_equal(std::ranges::count(line, '\t') + 1, width)) return false;
  }
  return lines > 1;
}

}  // namespace

void TableReader::step(Cursor& cursor) {
  if (header_.empty()) {
    take_header(cursor);
    return;
  }
  if (cursor.skip_any_of("\n")) return;
  const std::int64_t line = cursor.start().line;
  const auto [cells, lost_spaces, kept_quotes] = take_row(cursor, delimiter_);
  if (filled_width(cells) == 0) return;
  if (repeats_header(cells, line)) {
    emit(line, Event::kSkipped, json_string("a repeated header"));
  } else if (cells == Cells{"```"}) {
    emit(line, Event::kSkipped, json_string("a code fence"));
  } else if (delimiter_ == '|' && is_rule(cells)) {
    emit(line, Event::kSkipped, json_string("a row of dashes"));
  } else {
    check_width(cells, line);
    emit(line, Event::kRecord, as_object(cells));
    if (lost_spaces) emit(line, Event::kSkipped, json_string("spaces around a cell, which double quotes would keep"));
    if (kept_quotes) {
      emit(line, Event::kRemark,
           json_string(R"(kept the quotes around a cell in # of the rows, as those inside it are not written as "")"));
    }
    if (delimiter_ == '\t' && may_be_several_rows(cursor.taken(), cells.size())) {
      emit(line, Event::kRemark,
           json_string(R"(warning: in # of the rows, quotes join lines that look like rows of their own; if they )"
                       R"(are, put the cell in quotes and write its own as "")"));
    }
  }
}

void TableReader::take_header(Cursor& cursor) {
  const Header header = find_header(cursor.look(kSearchedBytes), known_, delimiter_);
  std::vector<std::int64_t> titles;
  for (std::size_t index = 0; index < header.lines_above; ++index) {
    const std::int64_t line = cursor.place().line;
    if (cursor.take_line().find_first_not_of(" \t,;") != std::string_view::npos) titles.push_back(line);
  }
  const std::int64_t line = cursor.place().line;
  const Cells names = take_row(cursor, header.delimiter).cells;
  delimiter_ = header.delimiter;
  named_ = filled_width(names);
  for (const std::int64_t title : titles) emit(title, Event::kSkipped, json_string("what stands above the header"));

  std::set<std::string> seen;
  for (const std::string& name : names) {
    const std::string& plain = header_.emplace_back(plain_name(name));
    const bool repeated = !seen.insert(plain).second;
    if (repeated && std::ranges::count(known_, plain) > 0) {
      throw InputError(line, "two columns are named " + json_string(name) + "; rename one of them");
    }
    keys_.push_back(json_string(plain.empty() || repeated ? "column " + std::to_string(keys_.size() + 1) : name));
  }
}

// Tables joined with `cat` keep their headers, which need not agree.
bool TableReader::repeats_header(const Cells& cells, std::int64_t line) const {
  if (cells.size() != header_.size() || std::ranges::count(header_, plain_name(cells.front())) == 0) return false;
  Cells names(cells.size());
  std::ranges::transform(cells, names.begin(), plain_name);
  if (names == header_) return true;
  if (std::multiset(names.begin(), names.end()) != std::multiset(header_.begin(), header_.end())) return false;
  throw InputError(line,
                   "the header is repeated with its columns in another order; put them in one order, or keep "
                   "the tables as files of one folder");
}

void TableReader::check_width(const Cells& cells, std::int64_t line) const {
  // A delimiter at the end of the header opens no column: a cell there has slipped out of its own.
  const bool too_many = filled_width(cells) > named_;
  if (!too_many && cells.size() >= named_) return;
  const std::size_t count = too_many ? filled_width(cells) : cells.size();
  const std::string name = delimiter_ == '\t' ? "a tab" : json_string({&delimiter_, 1});
  throw InputError(
      line, "the row has " + std::to_string(count) + (count == 1 ? " cell" : " cells") + ", but the header names " +
                std::to_string(named_) + "; " +
                (too_many ? "put a cell that holds " + name + " in double quotes, and name every column"
                          : "put " + name + " between cells, and a cell with a line break in double quotes"));
}

std::string TableReader::as_object(const Cells& cells) const {
  std::string json = "{";
  for (std::size_t column = 0; column < named_; ++column) {
    if (column > 0) json += ',';
    json.append(keys_[column]).append(":").append(json_string(cells[column]));
  }
  json += '}';
  return json;
}

}  // namespace tinsmith::data
