// A sum over columns, the last step of a gradient that was gathered in fp32.
#pragma once

#include "core/rows.h"

namespace tinsmith {

struct ColumnSumShared {
  u64 width;
  u32 rows;
  u32 scaled;  // whether there is a factor
};

}  // namespace tinsmith

#ifdef TS_HOST
#include "core/operand.h"

namespace tinsmith {

// output = factor x the sum of the rows, rounded once. All are contiguous.
struct ColumnSumCall {
  Operand input{};   // fp32 [rows, width], with at least one row
  Operand factor{};  // one fp32; may be absent
  Operand output{};
  ColumnSumShared shared{};

  // An item is a column.
  [[nodiscard]] Work work() const { return {"column_sum", shared.width, shared.rows}; }
};

}  // namespace tinsmith
#endif  // TS_HOST
