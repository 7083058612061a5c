// The threads that make a stream's transfers.
#pragma once

#include <condition_variable>
#include <cstddef>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

namespace tinsmith::disk {

// An NVMe drive reaches its speed only with many requests in flight, and each thread has one.
constexpr std::size_t kThreads = 16;
constexpr std::size_t kRequestBytes = std::size_t{2} << 20;

class Workers {
 public:
  explicit Workers(std::size_t count);
  Workers(const Workers&) = delete;
  Workers& operator=(const Workers&) = delete;
  // Waits for the requests that have begun, and drops the others.
  ~Workers();

  // Requests begin in this order. They must not throw.
  void post(std::function<void()> request);

 private:
  void work();
  void stop();

  std::mutex mutex_;
  std::condition_variable requested_;
  std::deque<std::function<void()>> requests_;
  bool stopping_ = false;
  std::vector<std::thread> threads_;
};

}  // namespace tinsmith::disk
