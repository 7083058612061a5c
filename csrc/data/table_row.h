// One row of a table, as spreadsheets write it and as people type it.
#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "data/cursor.h"

namespace tinsmith::data {

inline constexpr std::size_t kMostCells = 16'384;  // a spreadsheet's columns
inline constexpr char kNoDelimiter = '\n';         // the whole row is one cell

using Cells = std::vector<std::string>;

struct Row {
  Cells cells;
  bool lost_spaces = false;  // around a cell without quotes, where they may have been meant
  bool kept_quotes = false;  // around a cell whose inner quotes are not doubled, where they may not have been
};

// Spaces around a cell are dropped, unless they are inside its quotes. Throws InputError.
Row take_row(Cursor& cursor, char delimiter);

}  // namespace tinsmith::data
