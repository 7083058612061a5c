#include "data/file.h"

#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

namespace tinsmith::data {
namespace {

constexpr std::size_t kBlockBytes = std::size_t{1} << 20U;

[[noreturn]] void fail() { throw std::system_error(errno, std::generic_category()); }

template <typename Call>
std::size_t uninterrupted(Call call) {
  while (true) {
    if (const ssize_t count = call(); count >= 0) return static_cast<std::size_t>(count);
    if (errno != EINTR) fail();
  }
}

}  // namespace

void write_at(int file, std::uint64_t offset, Bytes bytes) {
  while (!bytes.empty()) {
    const std::size_t count =
        uninterrupted([&] { return pwrite(file, bytes.data(), bytes.size(), static_cast<off_t>(offset)); });
    bytes = bytes.subspan(count);
    offset += count;
  }
}

void for_each_block(int file, std::uint64_t offset, const std::function<void(Bytes)>& visit) {
  std::vector<std::byte> block(kBlockBytes);
  std::size_t filled = 0;
  while (true) {
    const std::size_t count = uninterrupted(
        [&] { return pread(file, block.data() + filled, block.size() - filled, static_cast<off_t>(offset)); });
    offset += count;
    filled += count;
    if (count > 0 && filled < block.size()) continue;
    visit(std::span(block).first(filled));
    if (count == 0) return;
    filled = 0;
  }
}

void Appender::append(Bytes bytes) {
  buffer_.insert(buffer_.end(), bytes.begin(), bytes.end());
  if (buffer_.size() >= kBlockBytes) flush();
}

void Appender::align() {
  while ((offset_ + buffer_.size()) % 8 != 0) buffer_.push_back(std::byte{0});
}

void Appender::flush() {
  write_at(file_, offset_, buffer_);
  offset_ += buffer_.size();
  buffer_.clear();
}

Mapping::Mapping(int file) {
  struct stat status{};
  if (fstat(file, &status) != 0) fail();
  size_ = static_cast<std::size_t>(status.st_size);
  if (size_ == 0) return;
  address_ = mmap(nullptr, size_, PROT_READ, MAP_SHARED, file, 0);
  if (address_ == MAP_FAILED) fail();
  madvise(address_, size_, MADV_RANDOM);
}

Mapping::~Mapping() {
  if (size_ > 0) munmap(address_, size_);
}

void Mapping::release() const {
  if (size_ > 0) madvise(address_, size_, MADV_DONTNEED);
}

}  // namespace tinsmith::data
