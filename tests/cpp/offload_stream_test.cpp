#include <gtest/gtest.h>

#include <algorithm>
#include <chrono>
#include <memory>
#include <numeric>
#include <random>
#include <thread>
#include <vector>

#include "disk/claim.h"
#include "disk/heap.h"
#include "disk/stream.h"
#include "scratch_folder.h"

namespace tinsmith::disk {
namespace {

constexpr std::size_t kPieces = 40;
constexpr std::size_t kSlots = 6;

// Each piece has two ranges, whose every byte is the piece's number plus the times that it has been used.
class Streams : public InScratchFolder {
 protected:
  void SetUp() override {
    for (std::size_t i = 0; i < kPieces; ++i) {
      Piece piece;
      for (const std::size_t bytes : {(1 + i % 3) * page_, page_}) {
        mapped_.push_back(heap_->allocate(bytes));
        std::fill_n(mapped_.back().get(), bytes, value_of(i));
        piece.push_back(heap_->range_of(mapped_.back().get(), bytes));
      }
      pieces_.push_back(piece);
    }
    std::iota(forward_.begin(), forward_.end(), 0);
  }

  [[nodiscard]] std::byte value_of(std::size_t piece) const { return static_cast<std::byte>(piece + uses_[piece]); }

  void use(std::size_t piece) {
    const std::span<std::byte> bytes = stream_.acquire(pieces_[piece]);
    EXPECT_EQ(std::ranges::count(bytes, value_of(piece)), (2 + piece % 3) * page_) << "piece " << piece;
    ++uses_[piece];
    std::ranges::fill(bytes, value_of(piece));
    stream_.release();
  }

  // Returns how many pieces came as a surprise.
  std::uint64_t pass(const std::vector<std::size_t>& real, Order order) {
    const std::uint64_t before = stream_.traffic().surprises;
    stream_.begin(pieces_, order);
    for (const std::size_t piece : real) use(piece);
    stream_.end();
    return stream_.traffic().surprises - before;
  }

  void expect_the_mapping_to_agree() const {
    for (std::size_t i = 0; i < mapped_.size(); ++i) {
      const std::size_t bytes = pieces_[i / 2][i % 2].bytes;
      EXPECT_EQ(std::count(mapped_[i].get(), mapped_[i].get() + bytes, value_of(i / 2)), bytes) << "range " << i;
    }
  }

  const std::size_t page_ = alignment();
  Claim claim_{folder_, 0};
  std::shared_ptr<Heap> heap_ = std::make_shared<Heap>(claim_.file());
  std::vector<std::byte> buffer_ = std::vector<std::byte>((4 * kSlots + 1) * page_);
  Stream stream_{*claim_.file(), buffer_, {.slots = kSlots, .threads = 3, .request_bytes = 2 * page_}};
  std::vector<std::shared_ptr<std::byte>> mapped_;
  std::vector<Piece> pieces_;
  std::vector<std::size_t> uses_ = std::vector<std::size_t>(kPieces);
  std::vector<std::size_t> forward_ = std::vector<std::size_t>(kPieces);
};

TEST_F(Streams, MoveEachByteOnceInEachDirectionWhenTheOrderIsKnown) {
  EXPECT_EQ(pass(forward_, Order::kExact), 0U);
  const std::uint64_t all = std::filesystem::file_size(claim_.file()->path()) - page_;
  EXPECT_EQ(stream_.traffic().bytes_read, all);
  EXPECT_EQ(stream_.traffic().bytes_written, all);
  expect_the_mapping_to_agree();
}

TEST_F(Streams, ReadAheadUnasked) {
  stream_.begin(pieces_, Order::kExact);
  while (stream_.traffic().bytes_read < (2 + 3 + 4) * page_) std::this_thread::sleep_for(std::chrono::milliseconds(1));
  stream_.end();
  EXPECT_EQ(stream_.traffic().bytes_read, (2 + 3 + 4) * page_);
  EXPECT_EQ(stream_.traffic().bytes_written, 0U);
}

TEST_F(Streams, LearnTheOrderOfABackwardPass) {
  std::vector<std::size_t> real = forward_;
  std::ranges::shuffle(real, std::mt19937(1));
  real.resize(30);
  EXPECT_GT(pass(real, Order::kGuessed), 10U);
  EXPECT_EQ(pass(forward_, Order::kExact), 0U);
  EXPECT_EQ(pass(real, Order::kGuessed), 0U);
}

TEST_F(Streams, GoOnReadingAheadPastPiecesThatNeverCome) {
  std::vector<std::size_t> real = forward_;
  std::erase_if(real, [](std::size_t piece) { return piece >= 5 && piece < 20; });
  EXPECT_EQ(pass(real, Order::kExact), 1U);
}

TEST_F(Streams, AreRightInAnyOrderWithRepeatsAndGapsDirectOrNot) {
  std::mt19937 random(7);
  for (int round = 0; round < 12; ++round) {
    claim_.file()->set_direct(round % 3 != 0);
    std::vector<std::size_t> real(random() % 60);
    std::size_t place = 0;
    for (std::size_t& piece : real) piece = place = (random() % 5 == 0 ? random() : place + random() % 3) % kPieces;
    pass(real, round % 2 == 0 ? Order::kExact : Order::kGuessed);
    expect_the_mapping_to_agree();

    const std::size_t edited = random() % kPieces;
    ++uses_[edited];
    for (const std::size_t part : {0, 1}) {
      std::fill_n(mapped_[2 * edited + part].get(), pieces_[edited][part].bytes, value_of(edited));
    }
  }
}

TEST_F(Streams, DropAPieceThatABrokenPassHeld) {
  stream_.begin(pieces_, Order::kExact);
  use(0);
  std::ranges::fill(stream_.acquire(pieces_[1]), std::byte{255});
  EXPECT_THROW(stream_.acquire(pieces_[2]), std::logic_error);
  pass(forward_, Order::kExact);
  expect_the_mapping_to_agree();
  EXPECT_THROW(stream_.release(), std::logic_error);
}

TEST_F(Streams, ReportAFailedWriteFromThenOn) {
  {
    const FileSizeLimit limit(pieces_.back().front().offset);
    EXPECT_TRUE(fails_with("cannot write", [&] { pass(forward_, Order::kExact); }));
  }
  EXPECT_TRUE(fails_with("cannot write", [&] { stream_.begin(pieces_, Order::kExact); }));
}

TEST_F(Streams, ReportAFileThatWasCutShort) {
  std::filesystem::resize_file(claim_.file()->path(), pieces_[20].front().offset);
  EXPECT_TRUE(fails_with("cut short", [&] { pass(forward_, Order::kExact); }));
}

TEST_F(Streams, RefusePiecesAndBuffersThatDoNotFit) {
  for (const Piece& piece : {Piece{}, Piece{{page_, 5 * page_}}, Piece{{1, page_}}, Piece{{page_, 1}}}) {
    EXPECT_THROW(stream_.acquire(piece), std::invalid_argument);
  }
  EXPECT_THROW(Stream(*claim_.file(), std::span(buffer_).first(page_)), std::invalid_argument);
}

}  // namespace
}  // namespace tinsmith::disk
