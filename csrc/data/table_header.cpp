#include "data/table_header.h"

#include <algorithm>
#include <utility>

#include "data/errors.h"

namespace tinsmith::data {
namespace {

constexpr std::size_t kSearchedLines = 50;
constexpr std::string_view kDelimiters = ",\t;|";

struct Candidate {
  char delimiter = kNoDelimiter;
  std::ptrdiff_t known = 0;   // cells that are likely names
  std::ptrdiff_t filled = 0;  // cells that are not empty
  std::size_t cells = 0;
  bool is_prose = false;  // it has a space after a delimiter
};

Candidate split(std::string_view line, char delimiter, std::span<const std::string> known) {
  Cursor cursor(line, true);
  try {
    const Cells cells = take_row(cursor, delimiter).cells;
    const auto is_known = [&](const std::string& cell) { return std::ranges::count(known, plain_name(cell)) > 0; };
    return {delimiter, std::ranges::count_if(cells, is_known), std::ssize(cells) - std::ranges::count(cells, ""),
            cells.size(), line.find(std::string{delimiter, ' '}) != std::string_view::npos};
  } catch (const InputError&) {
    return {};  // a title need not be a valid row
  }
}

Candidate best_split(std::string_view line, std::string_view delimiters, std::span<const std::string> known) {
  Candidate best;
  for (const char delimiter : delimiters) {
    const Candidate other = split(line, delimiter, known);
    if (std::pair(other.known, other.cells) > std::pair(best.known, best.cells)) best = other;
  }
  return best;
}

// How much a row looks like a header.
enum Rank { kNoHeader, kOneCell, kFullRow, kOneName, kTwoNames };

Rank rank_of(std::string_view line, const Candidate& row) {
  if (row.known > 1) return kTwoNames;
  if (row.filled == 0 || line.starts_with("# ") || line.starts_with("```")) return kNoHeader;
  if (row.known == 1) return kOneName;
  return row.filled > 1 ? kFullRow : kOneCell;
}

// The line breaks inside the cells of the row that starts here.
std::size_t breaks_in_row(Cursor cursor, char delimiter) {
  try {
    const Row row = take_row(cursor, delimiter);
    std::ptrdiff_t breaks = 0;
    for (const std::string& cell : row.cells) breaks += std::ranges::count(cell, '\n');
    return static_cast<std::size_t>(breaks);
  } catch (const InputError&) {
    return kSearchedLines;  // its quote closes past what is searched, or never
  }
}

}  // namespace

std::string plain_name(std::string_view name) {
  std::string plain;
  for (std::size_t index = 0; index < name.size(); ++index) {
    const char byte = name[index];
    if (name.substr(index).starts_with("\u00A0")) {
      ++index;
    } else if (std::string_view(" \t\n_-").find(byte) == std::string_view::npos) {
      plain += byte >= 'A' && byte <= 'Z' ? static_cast<char>(byte - 'A' + 'a') : byte;
    }
  }
  return plain;
}

Header find_header(std::string_view start, std::span<const std::string> known, char delimiter) {
  Cursor cursor(start, true);
  Header header{0, delimiter == 0 ? kNoDelimiter : delimiter};
  Rank best_rank = kNoHeader;
  std::size_t width_above = 0;
  std::size_t lines_in_cells = 0;
  bool may_be_title = false;  // the header so far is one name, such as "Messages", and nothing follows it yet
  for (std::size_t index = 0; index < kSearchedLines && cursor.peek() != Cursor::kEnd; ++index) {
    const Cursor row_start = cursor;
    const std::string_view line = cursor.take_line();
    if (lines_in_cells > 0) {  // a cell may hold anything, even a table
      --lines_in_cells;
      continue;
    }
    if (best_rank == kOneName) lines_in_cells = breaks_in_row(row_start, header.delimiter);
    if (lines_in_cells > 0) {
      may_be_title = false;
      continue;
    }
    if (line.size() == 5 && plain_name(line.substr(0, 4)) == "sep=") {  // Excel's way to name the delimiter
      if (delimiter == 0) delimiter = line.back();
      continue;
    }
    const Candidate row = best_split(line, delimiter == 0 ? kDelimiters : std::string_view(&delimiter, 1), known);
    const Rank rank = rank_of(line, row);
    // In a row like a full one above it, and with no gap between, one likely name is more probably a cell of data.
    const bool is_data = best_rank == kFullRow && row.delimiter == header.delimiter && row.cells == width_above;
    if (row.filled == 0) width_above = 0;
    const bool is_under_title = may_be_title && rank == kOneName && row.filled > 1 && !row.is_prose;
    if (row.filled > 0) may_be_title = false;
    if ((rank <= best_rank && !is_under_title) || (rank == kOneName && is_data)) continue;
    may_be_title = rank == kOneName && row.filled == 1;
    best_rank = rank;
    width_above = row.cells;
    header = {index, row.cells == 1 && delimiter == 0 ? kNoDelimiter : row.delimiter};
  }
  return header;
}

}  // namespace tinsmith::data
