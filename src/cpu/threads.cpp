#include "cpu/threads.hpp"

#include <sched.h>
#include <unistd.h>

#include <cfenv>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <system_error>
#include <thread>

namespace octavo::cpu {
namespace {

int usable_processors() {
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) == 0) return CPU_COUNT(&allowed);
  return static_cast<int>(std::max(std::thread::hardware_concurrency(), 1U));
}

/// The caller works too, and helpers join it. They start when they are first wanted.
class Pool final : public Executor {
 public:
  int threads() const override { return threads_; }

  void run(int count, const std::function<void()>& work) override {
    // A forked process has none of the helpers. A second caller would only compete for them.
    if (getpid() != process_ || !invite(count - 1, work)) {
      work();
      return;
    }
    work();
    std::unique_lock lock(mutex_);
    invitations_ = 0;
    left_.wait(lock, [&] { return working_ == 0; });
    work_ = nullptr;
  }

 private:
  bool invite(int helpers, const std::function<void()>& work) {
    const std::scoped_lock lock(mutex_);
    if (work_ != nullptr) return false;
    try {
      for (; helpers_ < helpers; ++helpers_) std::thread(&Pool::help, this).detach();
    } catch (const std::system_error&) {
      helpers = helpers_;  // The process may have no more threads.
    }
    work_ = &work;
    invitations_ = helpers;
    invited_.notify_all();
    return true;
  }

  [[noreturn]] void help() {
    std::unique_lock lock(mutex_);
    while (true) {
      invited_.wait(lock, [&] { return invitations_ > 0; });
      --invitations_;
      ++working_;
      lock.unlock();
      (*work_)();
      lock.lock();
      if (--working_ == 0) left_.notify_one();
    }
  }

  int threads_ = usable_processors();
  pid_t process_ = getpid();
  std::mutex mutex_;
  std::condition_variable invited_;
  std::condition_variable left_;
  const std::function<void()>* work_ = nullptr;
  int helpers_ = 0;
  int invitations_ = 0;
  int working_ = 0;
};

}  // namespace

Executor& own_pool() {
  static auto* const pool = new Pool;  // Never destroyed: its helpers wait until the process ends.
  return *pool;
}

void share_out(Executor& executor, std::int64_t tasks, const std::function<void(Tasks&)>& work) {
  Tasks shared(tasks);
  const auto threads = static_cast<int>(std::min<std::int64_t>(executor.threads(), tasks));
  if (threads <= 1) {
    work(shared);
    return;
  }
  std::exception_ptr failure;
  std::atomic_flag failed;
  // Each thread has its own treatment of subnormals. All take the caller's.
  std::fenv_t callers;
  std::fegetenv(&callers);
  executor.run(threads, [&] {
    std::fenv_t own;
    std::fegetenv(&own);
    std::fesetenv(&callers);
    try {
      work(shared);
    } catch (...) {
      if (!failed.test_and_set()) failure = std::current_exception();
    }
    std::fesetenv(&own);
  });
  if (failure) std::rethrow_exception(failure);
}

}  // namespace octavo::cpu
