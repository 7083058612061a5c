// Reads a model's frozen blocks ahead of their use, from files that it never writes, into a ring of host memory.
#pragma once

#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <exception>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <vector>

#include "disk/block_order.h"
#include "disk/file.h"
#include "disk/workers.h"

namespace tinsmith::disk {

// Bytes of a file, anywhere in it, that are part of one of a block's tensors.
struct Extent {
  std::size_t file = 0;
  std::uint64_t offset = 0;
  std::uint64_t bytes = 0;
  std::size_t tensor = 0;
  std::uint64_t place = 0;  // in the tensor
};

using Block = std::vector<Extent>;

// For one caller at a time. After a read has failed, or a file has been written to, every delivery throws that error.
class WeightStream {
 public:
  using Receiver = std::function<void(const Extent&, std::span<const std::byte>)>;

  // The ring must outlive the stream, and have at least three pages. The device has room for `slots` blocks.
  WeightStream(std::vector<std::unique_ptr<File>> files, const std::vector<Block>& blocks, std::span<std::byte> ring,
               std::size_t slots, std::size_t threads = kThreads);

  // Returns whether the block's slot has to be filled, by deliver().
  bool visit(Visit visit);
  // Hands over the block that was visited last, a piece at a time. Each piece's memory is used again once the receiver
  // has returned.
  void deliver(const Receiver& receiver);

  [[nodiscard]] Traffic traffic() const;

 private:
  struct Read {
    std::size_t block;
    std::size_t piece;
    std::span<std::byte> pages;
    std::size_t requests;  // that are not done yet
  };
  using Lock = std::unique_lock<std::mutex>;

  void restart(Lock& lock);
  void read_ahead();
  [[nodiscard]] std::byte* room_for(std::size_t bytes) const;
  void transfer(Read& read, std::size_t start);

  std::vector<std::unique_ptr<File>> files_;
  std::vector<Version> versions_;
  std::vector<Block> pieces_;  // the blocks, with extents that are short beside the ring
  std::span<std::byte> ring_;

  mutable std::mutex mutex_;
  std::condition_variable finished_;
  BlockOrder order_;
  std::size_t visited_ = 0;
  std::deque<Read> reads_;  // in the order of their use, which is that of the ring
  std::optional<std::size_t> next_block_;
  std::size_t next_piece_ = 0;
  bool cancelling_ = false;
  Traffic traffic_;
  std::exception_ptr error_;
  Workers workers_;  // last, so that they stop first
};

}  // namespace tinsmith::disk
