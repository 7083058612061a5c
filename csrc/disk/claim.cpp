#include "disk/claim.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <stdexcept>
#include <string>
#include <string_view>
#include <system_error>
#include <thread>

namespace tinsmith::disk {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kPrefix = "tinsmith-state-rank";
constexpr std::string_view kSuffix = ".bin";
constexpr std::string_view kMark =
    "Tinsmith's scratch file for optimizer state. Once its run has ended it is of no use.\n";

bool try_lock(const Descriptor& file) { return flock(file.number(), LOCK_EX | LOCK_NB) == 0; }

// Ranks start together, and one that is examining a dead file looks like its owner to another. So they take turns,
// where the folder can be locked. Safety does not rest on this: a file is only ever used by the claim that created it.
Descriptor take_turn(const fs::path& folder) {
  Descriptor directory(open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  for (int tries = 0; tries < 500 && directory && !try_lock(directory) && errno == EWOULDBLOCK; ++tries) {
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
  return directory;
}

// A run that was killed before it wrote the mark leaves an empty file.
bool is_ours(const Descriptor& file) {
  struct stat status{};
  if (!file || fstat(file.number(), &status) != 0 || !S_ISREG(status.st_mode)) return false;
  std::string start(kMark.size(), '\0');
  return status.st_size == 0 || (pread(file.number(), start.data(), start.size(), 0) > 0 && start == kMark);
}

Descriptor open_existing(const fs::path& path) {
  return Descriptor(open(path.c_str(), O_RDWR | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC));
}

void remove_if_still_named(int descriptor, const fs::path& path) {
  struct stat held{};
  struct stat named{};
  if (fstat(descriptor, &held) == 0 && lstat(path.c_str(), &named) == 0 && held.st_dev == named.st_dev &&
      held.st_ino == named.st_ino) {
    unlink(path.c_str());
  }
}

bool has_our_name(const fs::path& path) {
  const std::string stem = path.stem().string();
  return path.extension() == kSuffix && stem.starts_with(kPrefix) && stem.size() > kPrefix.size() &&
         stem.find_first_not_of("0123456789", kPrefix.size()) == std::string::npos;
}

// The system releases a lock however its process ends, so a file that can be locked has no owner.
void remove_dead_files(const fs::path& folder) {
  std::error_code unreadable;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, unreadable)) {
    if (!has_our_name(entry.path())) continue;
    const Descriptor file = open_existing(entry.path());
    if (is_ours(file) && try_lock(file)) remove_if_still_named(file.number(), entry.path());
  }
}

}  // namespace

Claim::Claim(const fs::path& folder, int rank) {
  std::error_code error;
  fs::create_directories(folder, error);
  if (error) fail("make the folder", folder, error.value());
  const Descriptor turn = take_turn(folder);
  remove_dead_files(folder);

  const fs::path path = fs::absolute(folder) / std::string(kPrefix).append(std::to_string(rank)).append(kSuffix);
  Descriptor created(open(path.c_str(), O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, S_IRUSR | S_IWUSR));
  if (!created) {
    if (errno != EEXIST) fail("create", path, errno);
    throw std::runtime_error(path.string() + (is_ours(open_existing(path))
                                                  ? " is in use by another run or another optimizer"
                                                  : " is in the way, and is not a file of this user's Tinsmith"));
  }
  const bool locked = flock(created.number(), LOCK_EX) == 0;
  if (!locked || pwrite(created.number(), kMark.data(), kMark.size(), 0) != std::ssize(kMark)) {
    const int reason = errno;
    remove_if_still_named(created.number(), path);
    fail(locked ? "write" : "lock", path, reason);
  }
  file_ = std::make_shared<File>(std::move(created), path);
}

Claim::~Claim() { remove_if_still_named(file_->descriptor(), file_->path()); }

}  // namespace tinsmith::disk
