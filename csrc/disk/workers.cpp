#include "disk/workers.h"

#include <stdexcept>
#include <utility>

namespace tinsmith::disk {

Workers::Workers(std::size_t count) {
  if (count == 0) throw std::invalid_argument("tinsmith: a stream needs a thread");
  try {
    while (threads_.size() < count) threads_.emplace_back([this] { work(); });
  } catch (...) {
    stop();
    throw;
  }
}

Workers::~Workers() { stop(); }

void Workers::post(std::function<void()> request) {
  {
    const std::scoped_lock lock(mutex_);
    requests_.push_back(std::move(request));
  }
  requested_.notify_one();
}

void Workers::work() {
  while (true) {
    std::unique_lock lock(mutex_);
    requested_.wait(lock, [this] { return stopping_ || !requests_.empty(); });
    if (stopping_) return;
    const std::function<void()> request = std::move(requests_.front());
    requests_.pop_front();
    lock.unlock();
    request();
  }
}

void Workers::stop() {
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  requested_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

}  // namespace tinsmith::disk
