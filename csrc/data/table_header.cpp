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
};

Candidate split(std::string_view line, char delimiter, std::span<const std::string> known) {
  Cursor cursor(line, true);
  try {
    const Cells cells = take_row(cursor, delimiter);
    const auto is_known = [&](const std::string& cell) { return std::ranges::count(known, plain_name(cell)) > 0; };
    return {delimiter, std::ranges::count_if(cells, is_known), std::ssize(cells) - std::ranges::count(cells, ""),
            cells.size()};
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

// Two likely names make a header. Failing that, one does, if only titles stand above it; or else the first full row.
Header find_header(std::string_view start, std::span<const std::string> known, char delimiter) {
  Cursor cursor(start, true);
  Header header{0, delimiter == 0 ? kNoDelimiter : delimiter};
  int best_rank = 0;
  for (std::size_t index = 0; index < kSearchedLines && cursor.peek() != Cursor::kEnd; ++index) {
    const std::string_view line = cursor.take_line();
    if (line.size() == 5 && plain_name(line.substr(0, 4)) == "sep=") {  // Excel's way to name the delimiter
      if (delimiter == 0) delimiter = line.back();
      continue;
    }
    const Candidate row = best_split(line, delimiter == 0 ? kDelimiters : std::string_view(&delimiter, 1), known);
    const bool is_comment = line.starts_with("# ") || line.starts_with("```");
    int rank = 0;
    if (row.known > 1) {
      rank = 4;
    } else if (!is_comment && row.filled > 0) {
      rank = row.known == 1 ? 3 : static_cast<int>(std::min<std::ptrdiff_t>(row.filled, 2));
    }
    // Below a full row, one likely name is more probably a cell of data.
    if (rank <= best_rank || (best_rank == 2 && rank == 3)) continue;
    best_rank = rank;
    header = {index, row.cells == 1 && delimiter == 0 ? kNoDelimiter : row.delimiter};
  }
  return header;
}

}  // namespace tinsmith::data
