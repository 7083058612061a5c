// Keeps a heap's pages from piling up in the process while code that knows nothing of it, such as torch.save, walks
// through all of them.
#pragma once

#include <chrono>
#include <future>
#include <thread>

#include "disk/heap.h"

namespace tinsmith::disk {

class PageUnmapper {
 public:
  explicit PageUnmapper(const Heap& heap)
      : thread_([&heap, stopped = stop_.get_future()] {
          while (stopped.wait_for(kInterval) == std::future_status::timeout) heap.unmap_pages();
        }) {}
  PageUnmapper(const PageUnmapper&) = delete;
  PageUnmapper& operator=(const PageUnmapper&) = delete;

  ~PageUnmapper() {
    stop_.set_value();
    thread_.join();
  }

 private:
  static constexpr std::chrono::milliseconds kInterval{25};  // 125 MB, for a reader of 5 GB/s

  std::promise<void> stop_;
  std::thread thread_;
};

}  // namespace tinsmith::disk
