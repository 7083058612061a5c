#include "disk/row_file.h"

#include <fcntl.h>
#include <gtest/gtest.h>

#include <chrono>
#include <cstdint>
#include <fstream>
#include <numeric>
#include <random>
#include <vector>

#include "scratch_folder.h"

namespace tinsmith::disk {
namespace {

using Indices = std::vector<std::int64_t>;
using Values = std::vector<std::int32_t>;

constexpr int kRows = 40;
constexpr int kWidth = 3;
constexpr StoredRows kTable{.offset = 5, .count = kRows, .bytes = kWidth * sizeof(std::int32_t)};

class RowFileTest : public InScratchFolder {
 protected:
  // Its values count up from `first`.
  void write(std::int32_t first) const {
    Values values(std::size_t{kRows} * kWidth);
    std::iota(values.begin(), values.end(), first);
    std::filesystem::create_directories(folder_);
    std::ofstream file(path_, std::ios::binary);
    file << "start";
    file.write(reinterpret_cast<const char*>(values.data()), kRows * kTable.bytes);
  }

  [[nodiscard]] RowFile opened() const {
    write(0);
    // A file's clock is coarse, and a test is quick.
    std::filesystem::last_write_time(path_, std::filesystem::last_write_time(path_) - std::chrono::seconds(2));
    return {Descriptor(open(path_.c_str(), O_RDONLY | O_CLOEXEC)), path_};
  }

  const std::filesystem::path path_ = folder_ / "table";
};

Values gathered(const RowFile& file, const Indices& indices) {
  Values values(indices.size() * kWidth, -1);
  file.gather(kTable, indices, std::as_writable_bytes(std::span(values)), threads(3));
  return values;
}

TEST_F(RowFileTest, GivesEachIndexItsRowWithRepeatsAndNeighbours) {
  const RowFile file = opened();
  std::mt19937 random(1);
  for (std::size_t count = 0; count < 200; ++count) {
    Indices indices;
    Values expected;
    for (std::int32_t row = 0; indices.size() < count;) {
      row = static_cast<std::int32_t>((random() % 3 == 0 ? random() : row + random() % 2) % kRows);
      indices.push_back(row);
      for (int column = 0; column < kWidth; ++column) expected.push_back(row * kWidth + column);
    }
    ASSERT_EQ(gathered(file, indices), expected);
  }
}

TEST_F(RowFileTest, RefusesAnIndexOfNoRow) {
  const RowFile file = opened();
  EXPECT_THROW(gathered(file, {0, kRows}), std::out_of_range);
  EXPECT_THROW(gathered(file, {-1}), std::out_of_range);
}

TEST_F(RowFileTest, OutlivesItsName) {
  const RowFile file = opened();
  std::filesystem::remove(path_);
  write(1000);
  EXPECT_EQ(gathered(file, {1}), (Values{3, 4, 5}));
}

TEST_F(RowFileTest, RefusesAFileThatWasWrittenToOrCutShort) {
  const RowFile file = opened();
  write(1000);
  EXPECT_TRUE(fails_with("has been written to", [&] { gathered(file, {1}); }));
  std::filesystem::resize_file(path_, 10);
  EXPECT_TRUE(fails_with("has been written to", [&] { gathered(file, {1}); }));
}

}  // namespace
}  // namespace tinsmith::disk
