#include "data/table_row.h"

#include <optional>

#include "data/errors.h"

namespace tinsmith::data {
namespace {

bool ends_cell(char next, char delimiter) { return next == delimiter || next == '\n' || next == Cursor::kEnd; }

bool skip_spaces(Cursor& cursor, char delimiter) {
  return !cursor.take_while([&](char next) { return next == ' ' && next != delimiter; }).empty();
}

// Nothing if the cell only happens to begin with a quotation, as in: "Hello" he said
std::optional<std::string> take_quoted(Cursor& cursor, char delimiter) {
  Cursor inside = cursor;
  inside.take();
  std::string cell;
  while (true) {
    cell += inside.take_while([](char next) { return next != '"'; });
    if (!inside.accept("\"")) {
      throw InputError(cursor.place().line,
                       R"(a cell opens with a quote that is never closed; close it, and write a quote inside as "")");
    }
    if (!inside.accept("\"")) break;
    cell += '"';
  }
  skip_spaces(inside, delimiter);
  if (ends_cell(inside.peek(), delimiter)) {
    cursor = inside;
    return cell;
  }
  if (cell.find('\n') == std::string::npos && cell.find(delimiter) == std::string::npos) return std::nullopt;
  throw InputError(cursor.place().line, "the quoted cell that opens here goes on after its closing quote, on line " +
                                            std::to_string(inside.place().line) +
                                            R"(; write a quote inside a cell as "", and close every cell)");
}

std::string take_cell(Cursor& cursor, char delimiter, Row& row) {
  const bool is_indented = skip_spaces(cursor, delimiter);
  if (cursor.peek() == '"') {
    if (std::optional<std::string> cell = take_quoted(cursor, delimiter)) return std::move(*cell);
  }
  const std::string_view cell = cursor.take_while([&](char next) { return !ends_cell(next, delimiter); });
  row.lost_spaces |= !cell.empty() && (is_indented || cell.ends_with(' '));
  row.kept_quotes |= cell.starts_with('"') && cell.ends_with('"');
  return std::string(cell.substr(0, cell.find_last_not_of(' ') + 1));
}

}  // namespace

Row take_row(Cursor& cursor, char delimiter) {
  cursor.accept(kByteOrderMark);  // files joined with `cat` keep theirs
  Row row;
  while (true) {
    row.cells.push_back(take_cell(cursor, delimiter, row));
    if (cursor.peek() == Cursor::kEnd || cursor.take() == "\n") return row;
    if (row.cells.size() == kMostCells) {
      throw RecordTooLarge(cursor.start().line, "the row has more than the limit of " + std::to_string(kMostCells) +
                                                    " cells; put each record on a line of its own");
    }
  }
}

}  // namespace tinsmith::data
