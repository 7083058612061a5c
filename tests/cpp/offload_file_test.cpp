#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <future>
#include <memory>
#include <optional>
#include <set>
#include <vector>

#include "disk/claim.h"
#include "disk/heap.h"
#include "disk/page_unmapper.h"
#include "scratch_folder.h"

namespace tinsmith::disk {
namespace {

namespace fs = std::filesystem;

std::set<std::string> names_in(const fs::path& folder) {
  std::set<std::string> names;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) names.insert(entry.path().filename());
  return names;
}

using Claims = InScratchFolder;

TEST_F(Claims, AreExclusiveUntilTheyEnd) {
  std::optional<Claim> first(std::in_place, folder_ / "made", 0);
  EXPECT_TRUE(fails_with("in use by another run", [&] { Claim(folder_ / "made", 0); }));
  const std::shared_ptr<File> lingering = first->file();
  EXPECT_TRUE(fs::exists(lingering->path()));
  first.reset();
  EXPECT_TRUE(fs::is_empty(folder_ / "made"));
  EXPECT_NO_THROW(Claim(folder_ / "made", 0));
}

TEST_F(Claims, OfRanksThatStartTogetherReplaceADeadRunsFiles) {
  {
    const Claim alive(folder_, 99);
    for (int rank = 0; rank < 6; ++rank) {
      fs::copy_file(alive.file()->path(), folder_ / ("tinsmith-state-rank" + std::to_string(rank) + ".bin"));
    }
    std::ofstream(folder_ / "tinsmith-state-rank6.bin").close();
  }
  std::vector<std::future<std::unique_ptr<Claim>>> starting(3);
  for (int rank = 0; rank < 3; ++rank) {
    starting[rank] = std::async(std::launch::async, [&, rank] { return std::make_unique<Claim>(folder_, rank); });
  }
  const std::array claims{starting[0].get(), starting[1].get(), starting[2].get()};
  EXPECT_EQ(names_in(folder_), (std::set<std::string>{"tinsmith-state-rank0.bin", "tinsmith-state-rank1.bin",
                                                      "tinsmith-state-rank2.bin"}));
}

TEST_F(Claims, LeaveOtherFilesAlone) {
  fs::create_directories(folder_ / "tinsmith-state-rank3.bin");
  std::ofstream(folder_ / "tinsmith-state-rank1.bin") << "the user's own";
  std::ofstream(folder_ / "empty").close();
  fs::create_symlink("empty", folder_ / "tinsmith-state-rank2.bin");
  fs::copy_file(Claim(folder_, 0).file()->path(), folder_ / "tinsmith-state-rank0 copy.bin");
  for (const int rank : {1, 2, 3}) EXPECT_TRUE(fails_with("is in the way", [&] { Claim(folder_, rank); }));
  {
    const Claim replaced(folder_, 0);
    fs::remove(replaced.file()->path());
    std::ofstream(replaced.file()->path()) << "put here meanwhile";
  }
  EXPECT_EQ(names_in(folder_).size(), 6U);
  EXPECT_TRUE(fails_with("cannot make the folder", [&] { Claim(folder_ / "empty" / "below", 0); }));
}

class Heaps : public InScratchFolder {
 protected:
  [[nodiscard]] std::size_t pages_in_file() const { return fs::file_size(file_->path()) / page_; }

  const std::size_t page_ = alignment();
  std::unique_ptr<Claim> claim_ = std::make_unique<Claim>(folder_, 0);
  std::shared_ptr<File> file_ = claim_->file();
  std::shared_ptr<Heap> heap_ = std::make_shared<Heap>(file_);
};

TEST_F(Heaps, AllocateWhatWasReservedInAnyOrderWithoutGrowing) {
  heap_->reserve(std::vector<std::size_t>{3 * page_, 0, 1});
  heap_->reserve(std::vector{2 * page_ - 1});
  EXPECT_EQ(pages_in_file(), 7U);
  const std::array held{heap_->allocate(1), heap_->allocate(2 * page_ - 1), heap_->allocate(3 * page_)};
  EXPECT_EQ(pages_in_file(), 7U);
  EXPECT_EQ(heap_->range_of(held[0].get(), 1), (Range{4 * page_, page_}));
  EXPECT_EQ(heap_->range_of(held[2].get() + page_, page_ + 1), (Range{2 * page_, 2 * page_}));
  EXPECT_NE(heap_->allocate(1), held[0]);
  EXPECT_EQ(pages_in_file(), 8U);

  EXPECT_FALSE(heap_->contains(&page_));
  EXPECT_THROW((void)heap_->range_of(held[0].get() + 1, 1), std::invalid_argument);
  EXPECT_THROW((void)heap_->range_of(held[0].get(), page_ + 1), std::invalid_argument);
}

TEST_F(Heaps, FindAFullDiskWhenReservingAndStayUsable) {
  heap_->reserve(std::vector{page_});
  EXPECT_TRUE(fails_with("is too full", [&] { heap_->reserve(std::vector{std::size_t{1} << 60}); }));
  {
    const FileSizeLimit limit(4 * page_);
    EXPECT_TRUE(fails_with("cannot reserve", [&] { heap_->reserve(std::vector{8 * page_}); }));
  }
  EXPECT_EQ(pages_in_file(), 2U);
  EXPECT_EQ(*heap_->allocate(8 * page_), std::byte{0});
}

TEST_F(Heaps, ReuseAFreedStretchAsZeros) {
  const std::size_t bytes = (1 << 20) + 3 * page_;
  std::fill_n(heap_->allocate(bytes).get(), bytes, std::byte{7});
  const std::size_t before = pages_in_file();
  const auto again = heap_->allocate(bytes);
  EXPECT_EQ(std::count(again.get(), again.get() + bytes, std::byte{0}), bytes);
  EXPECT_EQ(pages_in_file(), before);
}

TEST_F(Heaps, KeepTheirBytesThroughUnmappingAndPastTheirOwner) {
  const std::size_t bytes = 64 * page_;
  const auto memory = heap_->allocate(bytes);
  {
    const PageUnmapper unmapper(*heap_);
    std::fill_n(memory.get(), bytes / 2, std::byte{5});
    heap_->unmap_pages();
    std::fill_n(memory.get() + bytes / 2, bytes / 2, std::byte{5});
  }
  heap_->settle();
  heap_.reset();
  claim_.reset();
  file_.reset();
  EXPECT_TRUE(fs::is_empty(folder_));
  EXPECT_EQ(std::count(memory.get(), memory.get() + bytes, std::byte{5}), bytes);
}

TEST_F(Heaps, SeeATransferThatCouldNotBeDirect) {
  const auto memory = heap_->allocate(page_);
  const std::vector unaligned(4, std::byte{9});
  file_->write(heap_->range_of(memory.get(), 1).offset + 1, std::span(unaligned).subspan(1));
  EXPECT_EQ(std::count(memory.get(), memory.get() + page_, std::byte{9}), 3);
}

}  // namespace
}  // namespace tinsmith::disk
