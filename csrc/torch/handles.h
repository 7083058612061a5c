// Python names a C++ object by a number, since the stable ABI carries no objects.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <stdexcept>
#include <utility>

namespace tinsmith::binding {

using Handle = std::int64_t;

// `Object::kClosed` is the message for a handle that names nothing.
template <typename Object>
class Handles {
 public:
  static Handle add(std::shared_ptr<Object> object) {
    const std::scoped_lock lock(all().mutex_);
    all().open_.emplace(++all().last_, std::move(object));
    return all().last_;
  }

  static std::shared_ptr<Object> find(Handle handle) {
    const std::scoped_lock lock(all().mutex_);
    const auto found = all().open_.find(handle);
    if (found == all().open_.end()) throw std::runtime_error(Object::kClosed);
    return found->second;
  }

  static void close(Handle handle) {
    const std::shared_ptr<Object> destroyed_after_the_lock = find(handle);
    const std::scoped_lock lock(all().mutex_);
    all().open_.erase(handle);
  }

 private:
  // Never destroyed: a forked child that exits must not remove its parent's files, or wait for threads that it lacks.
  static Handles& all() {
    static auto* const handles = new Handles;
    return *handles;
  }

  std::mutex mutex_;
  std::map<Handle, std::shared_ptr<Object>> open_;
  Handle last_ = 0;
};

}  // namespace tinsmith::binding
