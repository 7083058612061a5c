#include "disk/weight_stream.h"

#include <fcntl.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <chrono>
#include <fstream>
#include <memory>
#include <random>
#include <thread>
#include <vector>

#include "scratch_folder.h"

namespace tinsmith::disk {
namespace {

constexpr std::size_t kBlocks = 6;
constexpr std::size_t kTensorBytes = 30001;  // so that nothing is aligned, the file's end included
constexpr std::size_t kHeaderBytes = 77;

// A block has two tensors. The second lies in the file with its halves exchanged.
class WeightStreams : public InScratchFolder {
 protected:
  void SetUp() override {
    std::mt19937 random(1);
    std::ranges::generate(contents_, [&] { return static_cast<char>(random()); });
    std::filesystem::create_directories(folder_);
    std::ofstream(path_, std::ios::binary).write(contents_.data(), std::ssize(contents_));
    for (std::size_t block = 0; block < kBlocks; ++block) {
      const std::size_t first = kHeaderBytes + 2 * block * kTensorBytes;
      const std::size_t half = kTensorBytes / 2;
      blocks_.push_back({{0, first, 5, 0, 0},
                         {0, first + 5, kTensorBytes - 5, 0, 5},
                         {0, first + 2 * kTensorBytes - half, half, 1, 0},
                         {0, first + kTensorBytes, kTensorBytes - half, 1, half}});
    }
  }

  void open(std::size_t slots, std::size_t ring_bytes = 3 * kTensorBytes) {
    stream_.reset();
    ring_.resize(std::max(ring_bytes, 3 * alignment()));
    const Descriptor file(::open(path_.c_str(), O_RDONLY));
    std::vector<std::unique_ptr<File>> files;
    files.push_back(reopen(file.number(), path_));
    stream_ = std::make_unique<WeightStream>(std::move(files), blocks_, ring_, slots, 3);
    slots_.assign(slots, std::vector<char>(2 * kTensorBytes));
  }

  // Returns how many had to be loaded.
  int use(const std::vector<std::size_t>& blocks, Pass pass) {
    int loaded = 0;
    for (const std::size_t block : blocks) {
      std::vector<char>& slot = slots_[block % slots_.size()];
      if (stream_->visit({block, pass})) {
        stream_->deliver([&](const Extent& piece, std::span<const std::byte> bytes) {
          std::ranges::copy(bytes, std::as_writable_bytes(std::span(slot)).subspan(place_of(piece)).begin());
        });
        ++loaded;
      }
      for (const Extent& each : blocks_[block]) {
        EXPECT_TRUE(std::ranges::equal(std::span(slot).subspan(place_of(each), each.bytes),
                                       std::span(contents_).subspan(each.offset, each.bytes)))
            << "block " << block;
      }
    }
    return loaded;
  }

  int step(std::vector<std::size_t> blocks) {
    const int forward = use(blocks, Pass::kForward);
    std::ranges::reverse(blocks);
    return forward + use(blocks, Pass::kBackward);
  }

  static std::size_t place_of(const Extent& extent) { return extent.tensor * kTensorBytes + extent.place; }

  const std::filesystem::path path_ = folder_ / "weights";
  const std::vector<std::size_t> all_{0, 1, 2, 3, 4, 5};
  std::vector<char> contents_ = std::vector<char>(kHeaderBytes + 2 * kBlocks * kTensorBytes);
  std::vector<Block> blocks_;
  std::vector<std::byte> ring_;
  std::vector<std::vector<char>> slots_;
  std::unique_ptr<WeightStream> stream_;
};

TEST_F(WeightStreams, ForeseesBothPassesAndKeepsTheBlocksAtEachTurn) {
  for (const int slots : {1, 2, 6}) {
    open(slots);
    EXPECT_EQ(step(all_), 12 - slots);
    EXPECT_EQ(step(all_), 12 - 2 * slots);
    EXPECT_EQ(stream_->traffic().surprises, 0);
  }
}

TEST_F(WeightStreams, ForeseesOnePassOfInferenceAfterAnother) {
  open(2);
  for (int token = 0; token < 3; ++token) EXPECT_EQ(use(all_, Pass::kInference), 6);
  EXPECT_EQ(stream_->traffic().surprises, 0);
}

TEST_F(WeightStreams, LearnsAnotherOrder) {
  open(1);
  const std::vector<std::size_t> order{1, 0, 4, 5, 2};
  step(order);
  step(order);
  const std::uint64_t surprises = stream_->traffic().surprises;
  EXPECT_GT(surprises, 0);
  step(order);
  EXPECT_EQ(stream_->traffic().surprises, surprises);
}

TEST_F(WeightStreams, ReadsTheNextBlockUnasked) {
  open(1);
  use({0}, Pass::kForward);
  for (int waits = 0; waits < 6000 && stream_->traffic().bytes_read < 4 * kTensorBytes; ++waits) {
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
  EXPECT_GE(stream_->traffic().bytes_read, 4 * kTensorBytes);
}

TEST_F(WeightStreams, ServesAnyOrderThroughAnyRing) {
  std::mt19937 random(2);
  for (const std::size_t ring_bytes : {std::size_t{0}, kTensorBytes, 100 * kTensorBytes}) {
    open(2, ring_bytes);
    for (int visits = 0; visits < 60; ++visits) use({random() % kBlocks}, static_cast<Pass>(random() % 3));
  }
}

TEST_F(WeightStreams, LoadsAgainWhatWasBrokenOff) {
  open(1);
  use({0}, Pass::kForward);
  ASSERT_TRUE(stream_->visit({1, Pass::kForward}));
  const auto interrupt = [](const Extent& piece, std::span<const std::byte>) {
    if (piece.tensor == 1) throw std::runtime_error("interrupted");
  };
  EXPECT_TRUE(fails_with("interrupted", [&] { stream_->deliver(interrupt); }));
  EXPECT_EQ(use({0, 1}, Pass::kForward), 2);
}

TEST_F(WeightStreams, RefusesAFileThatHasChanged) {
  open(1);
  std::filesystem::resize_file(path_, contents_.size() + 1);
  EXPECT_TRUE(fails_with("has been written to", [&] { step(all_); }));

  const Descriptor old(::open(path_.c_str(), O_RDONLY));
  std::filesystem::remove(path_);
  std::ofstream(path_) << "another";
  EXPECT_TRUE(fails_with("has been replaced", [&] { reopen(old.number(), path_); }));
}

}  // namespace
}  // namespace tinsmith::disk
