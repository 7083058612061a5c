// One process's exclusive scratch file in a folder that other ranks, and the user's own files, may share.
#pragma once

#include <filesystem>
#include <memory>

#include "disk/file.h"

namespace tinsmith::disk {

class Claim {
 public:
  // Makes the folder, clears it of the files that killed runs left, and creates and locks this rank's. Throws
  // std::runtime_error if a live claim has that file, or if something that Tinsmith did not write has its name.
  Claim(const std::filesystem::path& folder, int rank);
  Claim(const Claim&) = delete;
  Claim& operator=(const Claim&) = delete;
  // Removes the file's name. Its bytes last for as long as anything holds file().
  ~Claim();

  [[nodiscard]] const std::shared_ptr<File>& file() const { return file_; }

 private:
  std::shared_ptr<File> file_;
};

}  // namespace tinsmith::disk
