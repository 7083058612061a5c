#include "disk/stream.h"

#include <algorithm>
#include <memory>
#include <stdexcept>
#include <utility>

namespace tinsmith::disk {
namespace {

std::size_t bytes_of(const Piece& piece) {
  std::size_t bytes = 0;
  for (const Range& range : piece) bytes += range.bytes;
  return bytes;
}

}  // namespace

Stream::Stream(File& file, std::span<std::byte> buffer, const StreamShape& shape)
    : file_(file), shape_(shape), workers_(shape.threads) {
  void* start = buffer.data();
  std::size_t space = buffer.size();
  if (shape.slots < 2 || shape.request_bytes == 0 ||
      std::align(alignment(), shape.slots * alignment(), start, space) == nullptr) {
    throw std::invalid_argument("tinsmith: a stream needs two or more slots of at least a page");
  }
  shape_.request_bytes = aligned(shape.request_bytes);
  piece_bytes_ = space / shape.slots / alignment() * alignment();
  for (std::size_t i = 0; i < shape.slots; ++i) {
    slots_.push_back({static_cast<std::byte*>(start) + i * piece_bytes_, Use::kFree, {}, 0});
  }
}

Stream::~Stream() {
  Lock lock(mutex_);
  drain(lock);
}

void Stream::check(const Piece& piece) const {
  const auto is_whole = [](const Range& range) {
    return range.bytes > 0 && range.offset % alignment() == 0 && range.bytes % alignment() == 0;
  };
  if (piece.empty() || !std::ranges::all_of(piece, is_whole) || bytes_of(piece) > piece_bytes_) {
    throw std::invalid_argument("tinsmith: a piece must be whole pages, and fit one slot of the buffer");
  }
}

void Stream::begin(std::vector<Piece> expected, Order order) {
  for (const Piece& piece : expected) check(piece);
  end();
  const Lock lock(mutex_);
  access_order_.begin(std::move(expected), order);
  read_ahead();
}

std::span<std::byte> Stream::acquire(const Piece& piece) {
  check(piece);
  Lock lock(mutex_);
  if (slot_in(Use::kHeld) != nullptr) throw std::logic_error("tinsmith: a stream lends one piece at a time");
  const std::vector<const Piece*> expected = access_order_.upcoming(1);
  if (slot_with(piece) == nullptr && (expected.empty() || *expected.front() != piece)) ++traffic_.surprises;
  access_order_.visit(piece);

  // A piece that is used twice in a pass is found being written, and is read again after that.
  awaited_ = &piece;
  Slot* slot = nullptr;
  finished_.wait(lock, [&] {
    if (error_) return true;
    slot = slot_with(piece);
    if (Slot* const spare = slot == nullptr ? spare_slot() : nullptr) {
      spare->piece = piece;
      start(*spare, Use::kReading);
    }
    read_ahead();
    return slot != nullptr && slot->use == Use::kReady;
  });
  awaited_ = nullptr;
  if (error_) std::rethrow_exception(error_);
  slot->use = Use::kHeld;
  return {slot->memory, bytes_of(piece)};
}

void Stream::release() {
  const Lock lock(mutex_);
  if (error_) std::rethrow_exception(error_);
  Slot* const slot = slot_in(Use::kHeld);
  if (slot == nullptr) throw std::logic_error("tinsmith: no piece of the stream is held");
  start(*slot, Use::kWriting);
}

void Stream::end() {
  Lock lock(mutex_);
  drain(lock);
  if (error_) std::rethrow_exception(error_);
}

Traffic Stream::traffic() const {
  const Lock lock(mutex_);
  return traffic_;
}

void Stream::drain(Lock& lock) {
  access_order_.end();
  finished_.wait(lock, [this] { return slot_in(Use::kReading) == nullptr && slot_in(Use::kWriting) == nullptr; });
  for (Slot& slot : slots_) slot.use = Use::kFree;
}

Stream::Slot* Stream::slot_in(Use use) {
  const auto found = std::ranges::find(slots_, use, &Slot::use);
  return found == slots_.end() ? nullptr : &*found;
}

Stream::Slot* Stream::slot_with(const Piece& piece) {
  const auto found =
      std::ranges::find_if(slots_, [&](const Slot& slot) { return slot.use != Use::kFree && slot.piece == piece; });
  return found == slots_.end() ? nullptr : &*found;
}

// A free slot. If no write is about to free one, that of the piece whose turn is furthest off.
Stream::Slot* Stream::spare_slot() {
  Slot* spare = slot_in(Use::kFree);
  if (spare != nullptr || slot_in(Use::kWriting) != nullptr) return spare;
  for (Slot& slot : slots_) {
    if (slot.use != Use::kReady) continue;
    if (spare == nullptr || access_order_.distance(slot.piece) > access_order_.distance(spare->piece)) spare = &slot;
  }
  return spare;
}

void Stream::start(Slot& slot, Use use) {
  slot.use = use;
  std::byte* memory = slot.memory;
  for (const Range& range : slot.piece) {
    for (std::size_t done = 0; done < range.bytes; done += shape_.request_bytes) {
      const std::size_t bytes = std::min(shape_.request_bytes, range.bytes - done);
      workers_.post([this, &slot, use, offset = range.offset + done, part = std::span(memory + done, bytes)] {
        transfer(slot, use == Use::kWriting, offset, part);
      });
      ++slot.requests;
    }
    memory += range.bytes;
  }
}

void Stream::read_ahead() {
  if (error_ || (awaited_ != nullptr && slot_with(*awaited_) == nullptr)) return;
  const std::vector<const Piece*> upcoming = access_order_.upcoming(slots_.size() / 2);
  // A piece that was read and then passed by may still come, but it must not keep its slot for the whole pass.
  for (Slot& slot : slots_) {
    const auto is_it = [&](const Piece* piece) { return piece != nullptr && *piece == slot.piece; };
    if (slot.use == Use::kReady && !is_it(awaited_) && std::ranges::none_of(upcoming, is_it) &&
        access_order_.distance(slot.piece) > slots_.size()) {
      slot.use = Use::kFree;
    }
  }
  for (const Piece* piece : upcoming) {
    if (slot_with(*piece) != nullptr) continue;
    Slot* const slot = slot_in(Use::kFree);
    if (slot == nullptr) return;
    slot->piece = *piece;
    start(*slot, Use::kReading);
  }
}

void Stream::transfer(Slot& slot, bool writing, std::uint64_t offset, std::span<std::byte> memory) {
  std::exception_ptr error;
  try {
    writing ? file_.write(offset, memory) : file_.read(offset, memory);
  } catch (...) {
    error = std::current_exception();
  }
  const Lock lock(mutex_);
  if (!error_) error_ = error;
  (writing ? traffic_.bytes_written : traffic_.bytes_read) += memory.size();
  if (--slot.requests == 0) {
    slot.use = writing ? Use::kFree : Use::kReady;
    read_ahead();
    finished_.notify_one();
  }
}

}  // namespace tinsmith::disk
