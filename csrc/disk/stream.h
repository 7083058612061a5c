// Brings a file's pieces through a fixed buffer, one at a time, while threads read those ahead and write those behind.
#pragma once

#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <mutex>
#include <span>
#include <vector>

#include "disk/access_order.h"
#include "disk/file.h"
#include "disk/workers.h"

namespace tinsmith::disk {

struct StreamShape {
  std::size_t slots = 16;  // of one piece each; half of them read ahead
  std::size_t threads = kThreads;
  std::size_t request_bytes = kRequestBytes;
};

// A pass is begin(), then acquire() and release() for each piece in any order, then end(). Between passes the buffer
// holds nothing, so the file may be changed by other means. For one caller at a time.
//
// After a read or write has failed, the file is of no known step, and every call throws that error.
class Stream {
 public:
  // The file and the buffer must outlive the stream.
  Stream(File& file, std::span<std::byte> buffer, const StreamShape& shape = {});
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;
  ~Stream();

  // The most that the ranges of one piece may add up to.
  [[nodiscard]] std::size_t piece_bytes() const { return piece_bytes_; }

  // Ends the pass before, if it was broken off.
  void begin(std::vector<Piece> expected, Order order);
  // The piece's ranges, one after another.
  std::span<std::byte> acquire(const Piece& piece);
  // Writes back the piece that was acquired last.
  void release();
  // Waits for the writes. A piece that is still held is not written.
  void end();

  [[nodiscard]] Traffic traffic() const;

 private:
  enum class Use { kFree, kReading, kReady, kHeld, kWriting };
  struct Slot {
    std::byte* memory;
    Use use;
    Piece piece;
    std::size_t requests;  // that are not done yet
  };
  using Lock = std::unique_lock<std::mutex>;

  void check(const Piece& piece) const;
  Slot* slot_in(Use use);
  Slot* slot_with(const Piece& piece);
  Slot* spare_slot();
  void start(Slot& slot, Use use);
  void read_ahead();
  void drain(Lock& lock);
  void transfer(Slot& slot, bool writing, std::uint64_t offset, std::span<std::byte> memory);

  File& file_;
  StreamShape shape_;
  std::size_t piece_bytes_;
  std::vector<Slot> slots_;

  mutable std::mutex mutex_;
  std::condition_variable finished_;
  AccessOrder access_order_;
  const Piece* awaited_ = nullptr;  // by a caller who has no slot yet, and who comes before reading ahead
  Traffic traffic_;
  std::exception_ptr error_;
  Workers workers_;  // last, so that they stop first
};

}  // namespace tinsmith::disk
