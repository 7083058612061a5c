// The file of a token store: a header, the tokens, a table of rows, and the writer's own summary, each padded to 8
// bytes.
#pragma once

#include <array>
#include <cstdint>

#include "data/digest.h"

namespace tinsmith::data {

inline constexpr std::array kStoreMagic{'t', 's', 't', 'o', 'k', 'e', 'n', 's'};
inline constexpr std::uint64_t kStoreVersion = 2;

// The most inputs in a row.
struct RowLimits {
  std::uint64_t example = 0;
  std::uint64_t text = 0;
};

struct StoreHeader {
  std::array<char, 8> magic = kStoreMagic;
  std::uint64_t version = kStoreVersion;
  RowLimits limits;
  std::uint64_t tokens = 0;
  std::uint64_t rows = 0;
  std::uint64_t groups = 0;
  std::uint64_t evaluation_groups = 0;  // the last of them, which are never trained on
  std::uint64_t summary_bytes = 0;
  std::uint64_t targets = 0;  // of the others
  std::int64_t largest_token = 0;
  Digest content;   // of the rows' tokens and groups, but not of where they come from
  Digest checksum;  // of the rest of the file, and then of the fields above
};

struct Origin {
  std::int64_t file = 0;
  std::int64_t line = 0;
};

struct StoredRow {
  std::uint64_t start = 0;   // it ends where the next begins
  std::uint64_t group = 0;   // the rows of a group are consecutive, and are held out together
  std::uint64_t digest = 0;  // of the tokens without their marks
  Origin origin;
};

static_assert(sizeof(StoreHeader) == 120 && sizeof(StoredRow) == 40);

constexpr std::uint64_t padded_bytes(std::uint64_t bytes) { return (bytes + 7) / 8 * 8; }

}  // namespace tinsmith::data
