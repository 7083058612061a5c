#include "machine.h"

#include <algorithm>
#include <array>
#include <exception>
#include <functional>
#include <span>
#include <string>
#include <utility>

#include "collectives.h"
#include "fiber.h"
#include "flush_subnormals.h"
#include "order.h"
#include "rules.h"

namespace tinsmith::emulator {
namespace {

using tinsmith_abi::Collective;
using tinsmith_abi::Fault;
using tinsmith_abi::Word;

// Where a lane last stopped.
struct Stop {
  const void* site = nullptr;  // Null once it has returned.
  Collective collective = Collective::kThreadgroupBarrier;

  bool operator==(const Stop&) const = default;
};

std::string describe_thread(unsigned thread) {
  return concatenate("thread ", thread, " (SIMD group ", thread / kSimdWidth, ", lane ", thread % kSimdWidth, ")");
}

// A SIMD group runs alone until it returns or reaches a threadgroup barrier, which is the most skew that a GPU allows.
// Within it, each lane runs to its next collective and hands over to the next lane; the last hands back to the
// scheduler, which checks that all stopped at the same place and computes their results.
class Machine {
 public:
  void run(Function& function, const Grid& grid, std::vector<BoundBuffer> buffers);

 private:
  void run_group();
  void run_simd_group(unsigned simd_group);
  void require_same_stop(unsigned first, unsigned second);

  // These run on a lane's fiber.
  static void lane_main();
  void stop_at(Stop stop);
  void access(const void* address, std::size_t size, Access kind);
  [[noreturn]] void report(Fault fault, const std::string& place, const void* address, std::size_t alignment) const;
  template <class Service>
  static auto serve(Service service);
  template <Access Kind>
  static void check(const void* address, std::size_t size);

  static const tinsmith_abi::Host kHost;
  static Machine* running;

  DeviceMemory memory_;
  Function* function_ = nullptr;
  Grid* grid_ = nullptr;
  std::array<Fiber, kMaxGroupSize> fibers_;
  std::array<Context, kMaxGroupSize> contexts_{};
  std::array<Stop, kMaxGroupSize> stops_{};
  std::array<Exchange, kMaxGroupSize> exchanges_{};
  Context scheduler_ = nullptr;
  Order lanes_;
  unsigned thread_ = 0;
  std::exception_ptr failure_;
};

Machine* Machine::running = nullptr;

// An exception cannot unwind through the shader, so it is carried over to the scheduler and the lane is abandoned.
template <class Service>
auto Machine::serve(Service service) {
  try {
    return service(*running);
  } catch (...) {
    running->failure_ = std::current_exception();
  }
  tinsmith_switch_context(&running->contexts_[running->thread_], running->scheduler_);
  std::terminate();
}

template <Access Kind>
void Machine::check(const void* address, std::size_t size) {
  serve([=](Machine& machine) { machine.access(address, size, Kind); });
}

const tinsmith_abi::Host Machine::kHost = {
    .read = check<Access::kRead>,
    .write = check<Access::kWrite>,
    .update_atomically = check<Access::kAtomic>,
    .fault =
        [](Fault fault, const char* file, unsigned line, const void* address, std::size_t alignment) {
          serve([=](Machine& machine) { machine.report(fault, concatenate(file, ':', line), address, alignment); });
        },
    .meet =
        [](const void* site, Collective collective, Word first, Word second, Word third) {
          Exchange& exchange = running->exchanges_[running->thread_];
          exchange = {.first = first, .second = second, .third = third, .result = 0};
          running->stop_at({.site = site, .collective = collective});
          return exchange.result;
        },
    .buffer = [](unsigned slot) { return running->memory_.buffer(slot); },
    .builtin =
        [](tinsmith_abi::Builtin builtin, unsigned axis) {
          return serve([=](Machine& machine) { return machine.grid_->builtin(builtin, axis, machine.thread_); });
        },
    .threadgroup_variable =
        [](const char* name, unsigned number, std::size_t size, std::size_t alignment) {
          return serve(
              [=](Machine& machine) { return machine.memory_.threadgroup_variable(name, number, size, alignment); });
        },
};

void Machine::run(Function& function, const Grid& grid, std::vector<BoundBuffer> buffers) {
  Grid position = grid;
  running = this;
  function_ = &function;
  grid_ = &position;
  *function.kernel->host = &kHost;
  memory_.load(std::move(buffers));
  const FlushSubnormals flush;
  try {
    for (Order depth(grid.group_count(2), function.schedule); !depth.done();) {
      const unsigned z = depth.next();
      for (Order height(grid.group_count(1), function.schedule); !height.done();) {
        const unsigned y = height.next();
        for (Order width(grid.group_count(0), function.schedule); !width.done();) {
          position.enter({width.next(), y, z});
          run_group();
        }
      }
    }
  } catch (const Error& error) {
    const auto [x, y, z] = position.group();
    fail("group (", x, ", ", y, ", ", z, "), ", describe_thread(thread_), ": ", error.what());
  }
  memory_.write_back();
}

void Machine::run_group() {
  const unsigned threads = grid_->threads_in_group();
  memory_.begin_group();
  for (unsigned thread = 0; thread < threads; ++thread) contexts_[thread] = fibers_[thread].start(lane_main);
  do {
    for (Order order((threads + kSimdWidth - 1) / kSimdWidth, function_->schedule); !order.done();) {
      run_simd_group(order.next());
    }
    for (unsigned thread = kSimdWidth; thread < threads; thread += kSimdWidth) require_same_stop(0, thread);
    if ((exchanges_[0].first & tinsmith_abi::kThreadgroupFence) != 0) memory_.races().fence_group();
  } while (stops_[0].site != nullptr);
}

void Machine::run_simd_group(unsigned simd_group) {
  const unsigned first = simd_group * kSimdWidth;
  const unsigned count = std::min(kSimdWidth, grid_->threads_in_group() - first);
  for (;;) {
    lanes_ = Order(count, function_->schedule);
    thread_ = first + lanes_.next();
    tinsmith_switch_context(&scheduler_, contexts_[thread_]);
    if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
    for (unsigned lane = 1; lane < count; ++lane) require_same_stop(first, first + lane);
    const Stop stop = stops_[first];
    if (stop.site == nullptr || stop.collective == Collective::kThreadgroupBarrier) return;
    if (stop.collective == Collective::kSimdgroupBarrier &&
        (exchanges_[first].first & tinsmith_abi::kThreadgroupFence) != 0) {
      memory_.races().fence_simd_group(simd_group);
    }
    resolve(stop.collective, std::span(exchanges_).subspan(first, count));
  }
}

void Machine::require_same_stop(unsigned first, unsigned second) {
  if (stops_[first] == stops_[second]) return;
  if (stops_[first].site == nullptr) std::swap(first, second);
  thread_ = second;
  const char* awaited = name_of(stops_[first].collective);
  if (stops_[second].site == nullptr) fail("returned while ", describe_thread(first), " waits at a ", awaited);
  fail("waits at a ", name_of(stops_[second].collective), " while ", describe_thread(first), " waits at a different ",
       awaited);
}

void Machine::lane_main() {
  running->function_->kernel->run();
  running->stop_at({});
}

inline void Machine::stop_at(Stop stop) {
  stops_[thread_] = stop;
  Context* own = &contexts_[thread_];
  if (lanes_.done()) {
    tinsmith_switch_context(own, scheduler_);
  } else {
    thread_ = thread_ - thread_ % kSimdWidth + lanes_.next();
    tinsmith_switch_context(own, contexts_[thread_]);
  }
}

inline void Machine::access(const void* address, std::size_t size, Access kind) {
  if (memory_.holds(address)) {
    memory_.access(address, size, kind, thread_);
  } else if (!fibers_[thread_].holds(address)) {
    const tinsmith_abi::Kernel& kernel = *function_->kernel;
    const bool global =
        !std::less<const void*>()(address, kernel.image_begin) && std::less<const void*>()(address, kernel.image_end);
    if (!global) fail("out of bounds: ", verb(kind), size, " bytes at ", memory_.describe(address));
    if (kind != Access::kRead) fail("read-only memory: writes ", size, " bytes of a program-scope variable");
  }
}

void Machine::report(Fault fault, const std::string& place, const void* address, std::size_t alignment) const {
  if (fault == Fault::kArrayIndex) fail("out of bounds: an array index at ", place);
  if (fault == Fault::kVectorIndex) fail("out of bounds: the index of a vector's component");
  if (fault == Fault::kDivision) fail("integer division by zero at ", place);
  if (fault == Fault::kFloatCast) fail("float cast overflow: NaN, or a value that the integer cannot hold, at ", place);
  fail("misaligned: ", place, " needs ", alignment, "-byte alignment at ",
       fibers_[thread_].holds(address) ? "one of the thread's variables" : memory_.describe(address));
}

}  // namespace

void execute(Function& function, const Grid& grid, std::vector<BoundBuffer> buffers) {
  static Machine machine;  // Its stacks and address space serve every dispatch.
  machine.run(function, grid, std::move(buffers));
}

}  // namespace tinsmith::emulator
