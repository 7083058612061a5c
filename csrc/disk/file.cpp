#include "disk/file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#ifdef __linux__
#include <linux/magic.h>
#include <sys/vfs.h>
#endif

#include <algorithm>
#include <cerrno>
#include <iomanip>
#include <memory>
#include <sstream>
#include <stdexcept>
#include <system_error>
#include <vector>

namespace tinsmith::disk {
namespace {

constexpr std::uint64_t kZerosAtOnce = 1 << 20;

std::string in_units(std::uint64_t bytes) {
  const bool large = bytes >= (1U << 30);
  std::ostringstream text;
  text << std::fixed << std::setprecision(2) << static_cast<double>(bytes) / (large ? 1U << 30 : 1U << 20)
       << (large ? " GiB" : " MiB");
  return text.str();
}

// Returns 0 or an error number.
int preallocate(int descriptor, off_t end, off_t bytes) {
#ifdef __APPLE__
  fstore_t request{};
  request.fst_flags = F_ALLOCATEALL;
  request.fst_posmode = F_PEOFPOSMODE;
  request.fst_length = bytes;
  return fcntl(descriptor, F_PREALLOCATE, &request) == -1 || ftruncate(descriptor, end + bytes) != 0 ? errno : 0;
#else
  while (fallocate(descriptor, 0, end, bytes) != 0) {
    if (errno != EINTR) return errno;
  }
  return 0;
#endif
}

bool bypass_cache(int descriptor, bool wanted) {
#ifdef __APPLE__
  return fcntl(descriptor, F_NOCACHE, wanted ? 1 : 0) != -1;
#else
  return fcntl(descriptor, F_SETFL, wanted ? O_DIRECT : 0) != -1;
#endif
}

}  // namespace

std::size_t alignment() {
  static const auto page = static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
  return page;
}

std::size_t aligned(std::size_t bytes) { return (bytes + alignment() - 1) / alignment() * alignment(); }

void fail(const std::string& action, const std::filesystem::path& path, int error) {
  throw std::runtime_error("cannot " + action + " " + path.string() + ": " + std::generic_category().message(error));
}

Descriptor::~Descriptor() {
  if (number_ >= 0) close(number_);
}

Version version_of(int descriptor, const std::filesystem::path& path) {
  struct stat status{};
  if (fstat(descriptor, &status) != 0) fail("examine", path, errno);
#ifdef __APPLE__
  const timespec written = status.st_mtimespec;
#else
  const timespec written = status.st_mtim;
#endif
  return {status.st_size, written.tv_sec, written.tv_nsec};
}

void check_unchanged(int descriptor, const std::filesystem::path& path, const Version& opened) {
  if (version_of(descriptor, path) != opened) {
    throw std::runtime_error(path.string() + " has been written to since it was opened");
  }
}

std::unique_ptr<File> reopen(int descriptor, const std::filesystem::path& path) {
  Descriptor own(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  struct stat given{};
  struct stat found{};
  if (!own || fstat(descriptor, &given) != 0 || fstat(own.number(), &found) != 0) fail("open", path, errno);
  if (given.st_dev != found.st_dev || given.st_ino != found.st_ino) {
    throw std::runtime_error(path.string() + " has been replaced since it was opened");
  }
  return std::make_unique<File>(std::move(own), path);
}

File::File(Descriptor descriptor, std::filesystem::path path)
    : descriptor_(std::move(descriptor)), path_(std::move(path)) {
  set_direct(true);
}

void File::set_direct(bool wanted) { direct_ = bypass_cache(descriptor(), wanted) && wanted; }

bool File::is_in_memory() const {
#ifdef __linux__
  struct statfs system{};
  return fstatfs(descriptor(), &system) == 0 && (system.f_type == TMPFS_MAGIC || system.f_type == RAMFS_MAGIC);
#else
  return false;
#endif
}

std::uint64_t File::grow(std::uint64_t bytes) {
  struct stat status{};
  if (fstat(descriptor(), &status) != 0) fail("examine", path_, errno);
  const std::uint64_t end = aligned(status.st_size);
  // Asking for too much would fill the disk for a moment, under everything else that writes to it.
  std::error_code unknown;
  const std::filesystem::space_info space = std::filesystem::space(path_.parent_path(), unknown);
  if (!unknown && space.capacity > 0 && space.available < bytes) {
    throw std::runtime_error("the disk of " + path_.parent_path().string() + " is too full: " + in_units(bytes) +
                             " are needed, and " + in_units(space.available) + " are free");
  }
  try {
    const int error = preallocate(descriptor(), status.st_size, static_cast<off_t>(end + bytes) - status.st_size);
    if (error == ENOTSUP || error == ENOSYS || error == EINVAL) {
      write_zeros(end, bytes);
    } else if (error != 0) {
      fail("reserve " + in_units(bytes) + " of disk space for", path_, error);
    }
  } catch (...) {
    [[maybe_unused]] const int ignored = ftruncate(descriptor(), status.st_size);
    throw;
  }
  return end;
}

template <typename Byte, typename Call>
void File::transfer(const char* action, std::uint64_t offset, std::span<Byte> bytes, std::size_t needed, Call call) {
  for (std::size_t done = 0; done < std::min(needed, bytes.size());) {
    const bool direct = direct_;
    const ssize_t moved = call(descriptor(), &bytes[done], bytes.size() - done, static_cast<off_t>(offset + done));
    if (moved > 0) {
      done += moved;
    } else if (moved == 0) {
      throw std::runtime_error(path_.string() + " has been cut short by another program");
    } else if (direct && (errno == EINVAL || errno == EFAULT)) {
      // Some file systems accept the flag and refuse the transfer, and some drivers' pinned memory cannot take part.
      set_direct(false);
    } else if (errno != EINTR) {
      fail(action, path_, errno);
    }
  }
  if (!direct_) drop_cached(offset, bytes.size());
}

void File::read(std::uint64_t offset, std::span<std::byte> into, std::size_t needed) {
  transfer("read", offset, into, needed, pread);
}

void File::write(std::uint64_t offset, std::span<const std::byte> from) {
  transfer("write", offset, from, from.size(), pwrite);
}

void File::write_zeros(std::uint64_t offset, std::uint64_t bytes) {
  const std::size_t at_once = std::min(bytes, kZerosAtOnce);
  std::vector<std::byte> memory(at_once + alignment());
  void* zeros = memory.data();
  std::size_t space = memory.size();
  std::align(alignment(), at_once, zeros, space);
  for (std::uint64_t done = 0; done < bytes; done += at_once) {
    write(offset + done, {static_cast<const std::byte*>(zeros), std::min<std::size_t>(at_once, bytes - done)});
  }
}

void File::drop_cached([[maybe_unused]] std::uint64_t offset, [[maybe_unused]] std::uint64_t bytes) const {
#ifdef __linux__
  const auto start = static_cast<off_t>(offset);
  const auto length = static_cast<off_t>(bytes);
  const unsigned to_the_end = SYNC_FILE_RANGE_WAIT_BEFORE | SYNC_FILE_RANGE_WRITE | SYNC_FILE_RANGE_WAIT_AFTER;
  // A cached write learns of a failing disk only here. Other errors mean that the call itself is unsupported.
  if (sync_file_range(descriptor(), start, length, to_the_end) != 0 && (errno == EIO || errno == ENOSPC)) {
    fail("write", path_, errno);
  }
  posix_fadvise(descriptor(), start, length, POSIX_FADV_DONTNEED);
#endif
}

}  // namespace tinsmith::disk
