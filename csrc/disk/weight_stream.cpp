#include "disk/weight_stream.h"

#include <algorithm>
#include <stdexcept>
#include <utility>

namespace tinsmith::disk {
namespace {

constexpr std::size_t kMostPieceBytes = std::size_t{16} << 20;
constexpr std::size_t kLeastPieces = 16;  // in the ring, so that little of it lies idle while one is handed over

std::span<std::byte> whole_pages(std::span<std::byte> memory) {
  void* start = memory.data();
  std::size_t space = memory.size();
  if (std::align(alignment(), 2 * alignment(), start, space) == nullptr) {
    throw std::invalid_argument("tinsmith: a stream's ring needs three pages");
  }
  return {static_cast<std::byte*>(start), space / alignment() * alignment()};
}

// How far into its first page it begins.
std::size_t lead(const Extent& extent) { return extent.offset % alignment(); }

// Joins what lies together both in the file and in the tensor, and cuts it at pages' ends into at most `most` bytes.
Block pieces_of(const Block& block, std::size_t most) {
  Block pieces;
  for (Extent rest : block) {
    while (rest.bytes > 0) {
      Extent* last = pieces.empty() ? nullptr : &pieces.back();
      if (last == nullptr || last->file != rest.file || last->offset + last->bytes != rest.offset ||
          last->tensor != rest.tensor || last->place + last->bytes != rest.place || lead(*last) + last->bytes == most) {
        last = &pieces.emplace_back(Extent{rest.file, rest.offset, 0, rest.tensor, rest.place});
      }
      const std::uint64_t taken = std::min<std::uint64_t>(rest.bytes, most - lead(*last) - last->bytes);
      last->bytes += taken;
      rest = {rest.file, rest.offset + taken, rest.bytes - taken, rest.tensor, rest.place + taken};
    }
  }
  return pieces;
}

}  // namespace

WeightStream::WeightStream(std::vector<std::unique_ptr<File>> files, const std::vector<Block>& blocks,
                           std::span<std::byte> ring, std::size_t slots, std::size_t threads)
    : files_(std::move(files)), ring_(whole_pages(ring)), order_(blocks.size(), slots), workers_(threads) {
  for (const auto& file : files_) versions_.push_back(version_of(file->descriptor(), file->path()));
  const std::size_t most = std::min(aligned(ring_.size() / kLeastPieces), kMostPieceBytes);
  const auto has_file = [&](const Extent& extent) { return extent.file < files_.size(); };
  for (const Block& block : blocks) {
    if (pieces_.emplace_back(pieces_of(block, most)).empty() || !std::ranges::all_of(block, has_file)) {
      throw std::invalid_argument("tinsmith: each block of a stream must have some bytes, in its files");
    }
  }
}

bool WeightStream::visit(Visit visit) {
  Lock lock(mutex_);
  if (!order_.visit(visit)) return false;
  visited_ = visit.block;
  if (reads_.empty() || reads_.front().block != visited_ || reads_.front().piece != 0) restart(lock);
  return true;
}

void WeightStream::deliver(const Receiver& receiver) {
  Lock lock(mutex_);
  for (const Extent& piece : pieces_[visited_]) {
    if (error_) std::rethrow_exception(error_);
    if (reads_.empty() || &pieces_[reads_.front().block][reads_.front().piece] != &piece) {
      throw std::logic_error("tinsmith: a block is delivered once, after a visit that asks for it");
    }
    finished_.wait(lock, [this] { return reads_.front().requests == 0; });
    if (error_) std::rethrow_exception(error_);
    const std::span<const std::byte> bytes = reads_.front().pages.subspan(lead(piece), piece.bytes);
    lock.unlock();
    receiver(piece, bytes);
    lock.lock();
    reads_.pop_front();
    read_ahead();
  }
  order_.loaded();
}

Traffic WeightStream::traffic() const {
  const Lock lock(mutex_);
  return traffic_;
}

void WeightStream::restart(Lock& lock) {
  if (!reads_.empty()) ++traffic_.surprises;
  cancelling_ = true;
  const auto is_done = [](const Read& read) { return read.requests == 0; };
  finished_.wait(lock, [&] { return std::ranges::all_of(reads_, is_done); });
  cancelling_ = false;
  reads_.clear();
  next_block_.reset();
  order_.restart();
  read_ahead();
}

void WeightStream::read_ahead() {
  while (!error_) {
    if (!next_block_ || next_piece_ == pieces_[*next_block_].size()) {
      next_block_ = order_.foresee();
      next_piece_ = 0;
    }
    if (!next_block_) return;
    const Extent& piece = pieces_[*next_block_][next_piece_];
    const std::size_t bytes = aligned(lead(piece) + piece.bytes);
    std::byte* const room = room_for(bytes);
    if (room == nullptr) return;
    Read& read = reads_.emplace_back(Read{*next_block_, next_piece_++, {room, bytes}, 0});
    for (std::size_t start = 0; start < bytes; start += kRequestBytes) {
      workers_.post([this, &read, start] { transfer(read, start); });
      ++read.requests;
    }
  }
}

std::byte* WeightStream::room_for(std::size_t bytes) const {
  if (reads_.empty()) return ring_.data();
  std::byte* const oldest = reads_.front().pages.data();
  std::byte* next = reads_.back().pages.data() + reads_.back().pages.size();
  if (next > oldest) {
    if (std::cmp_greater_equal(ring_.data() + ring_.size() - next, bytes)) return next;
    next = ring_.data();
  }
  return std::cmp_greater_equal(oldest - next, bytes) ? next : nullptr;
}

void WeightStream::transfer(Read& read, std::size_t start) {
  const Extent& piece = pieces_[read.block][read.piece];
  const std::span<std::byte> pages = read.pages.subspan(start, std::min(kRequestBytes, read.pages.size() - start));
  Lock lock(mutex_);
  if (!cancelling_ && !error_) {
    lock.unlock();
    std::exception_ptr error;
    try {
      File& file = *files_[piece.file];
      file.read(piece.offset - lead(piece) + start, pages, lead(piece) + piece.bytes - start);
      check_unchanged(file.descriptor(), file.path(), versions_[piece.file]);
    } catch (...) {
      error = std::current_exception();
    }
    lock.lock();
    if (!error_) error_ = error;
    traffic_.bytes_read += pages.size();
  }
  if (--read.requests == 0) finished_.notify_one();
}

}  // namespace tinsmith::disk
