// The CPU back end's threads, and its edges on exactly sized buffers, where ASan sees any overrun.
#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <cstdint>
#include <random>
#include <stdexcept>
#include <thread>
#include <vector>

#include "cpu/backend.hpp"
#include "cpu/threads.hpp"
#include "numeric/w4a8.hpp"
#include "octavo/octavo.hpp"
#include "reference/reference.hpp"

namespace octavo::cpu {
namespace {

/// Starts threads of its own, as a program's executor might.
class Starter final : public Executor {
 public:
  int threads() const override { return 3; }

  void run(int count, const std::function<void()>& work) override {
    ++runs;
    std::vector<std::jthread> started(count);
    for (std::jthread& thread : started) thread = std::jthread(work);
  }

  int runs = 0;
};

bool takes_each_task_once(Executor& executor) {
  std::vector<std::atomic<int>> visits(1000);
  share_out(executor, std::ssize(visits), [&](Tasks& tasks) {
    while (const auto task = tasks.next()) ++visits[*task];
  });
  return std::ranges::all_of(visits, [](const auto& count) { return count == 1; });
}

TEST(Threads, ThePoolServesSeveralCallersAtOnce) {
  std::vector<std::jthread> callers(4);
  for (std::jthread& caller : callers) {
    caller = std::jthread([] {
      for (int i = 0; i < 200; ++i) ASSERT_TRUE(takes_each_task_once(own_pool()));
    });
  }
}

TEST(Threads, ThePoolWorksAfterAFork) {
  ASSERT_TRUE(takes_each_task_once(own_pool()));
  const pid_t child = fork();
  if (child == 0) _exit(takes_each_task_once(own_pool()) ? 0 : 1);
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
}

TEST(Threads, AFailureReachesTheCaller) {
  Starter executor;
  EXPECT_THROW(share_out(executor, 9, [](Tasks&) { throw std::length_error("no room"); }),
               std::length_error);
}

TEST(Threads, ACallUsesItsContextsExecutor) {
  constexpr int kSide = 512;
  const std::vector<float> x(std::size_t{kSide} * kSide, 2);
  std::vector<std::int8_t> codes(x.size());
  std::vector<float> scales(kSide);
  Starter executor;
  quantize_int8({x.data(), DType::fp32, kSide, kSide},
                {{codes.data(), DType::int8, kSide, kSide}, {scales.data(), DType::fp32, kSide, 1}},
                {}, Context::cpu(executor));
  EXPECT_EQ(executor.runs, 1);
  EXPECT_EQ(std::ranges::count(codes, 127), std::ssize(codes));
}

class EachIsa : public testing::TestWithParam<CpuIsa> {
 protected:
  void SetUp() override {
    if (GetParam() > newest_isa()) GTEST_SKIP() << "needs a processor with " << name_of(GetParam());
  }

  int up_to(int most) { return 1 + static_cast<int>(random_() % most); }

  /// Each element is `make()`.
  template <class Make>
  Matrix filled(DType dtype, std::int64_t rows, std::int64_t cols, Make make) {
    using T = decltype(make());
    auto* data = reinterpret_cast<T*>(buffers_.emplace_back(rows * cols * sizeof(T)).data());
    std::generate_n(data, rows * cols, make);
    return {data, dtype, rows, cols};
  }

  Matrix powers_of_two(std::int64_t rows, std::int64_t cols) {
    return filled(DType::fp32, rows, cols, [&] { return static_cast<float>(up_to(2)); });
  }

  Matrix bytes(std::int64_t rows, std::int64_t cols, int least, int count) {
    return filled(DType::int8, rows, cols,
                  [&] { return static_cast<std::int8_t>(least - 1 + up_to(count)); });
  }

  static void expect_the_references_result(auto problem) {
    std::vector<float> got(std::size_t{1} * problem.m() * problem.n());
    std::vector<float> want(got.size());
    problem.out = {got.data(), DType::fp32, problem.m(), problem.n()};
    matmul(problem, Host(GetParam(), {}));
    problem.out.data = want.data();
    reference::matmul(problem);
    EXPECT_EQ(got, want) << problem.m() << " x " << problem.n() << " x " << problem.k();
  }

 private:
  std::mt19937 random_{5};
  std::vector<std::vector<std::byte>> buffers_;
};

TEST_P(EachIsa, MultipliesFp8WithinItsBuffers) {
  for (int trial = 0; trial < 30; ++trial) {
    const int k = trial % 2 == 0 ? up_to(1500) : 128 * up_to(10);
    const int block_cols = std::min(k, trial % 3 == 0 ? up_to(300) : 128);
    const auto operand = [&](std::int64_t rows) {
      const auto code = [&] { return Fp8::encode(static_cast<float>(up_to(15) - 8)); };
      return Quantized{filled(DType::fp8, rows, k, code),
                       powers_of_two(rows, ceil_div(k, block_cols)),
                       {1, block_cols}};
    };
    const int n = up_to(70);
    expect_the_references_result(
        MatmulProblem{operand(up_to(15)), operand(n), {}, powers_of_two(1, n)});
  }
}

TEST_P(EachIsa, MultipliesW4A8WithinItsBuffers) {
  for (int trial = 0; trial < 30; ++trial) {
    const int m = up_to(15);
    const int n = up_to(70);
    const int k = up_to(700);
    const int padded = round_up(n, w4a8::kPackSide);
    const std::int64_t groups = ceil_div(k, w4a8::kGroupCols);
    const Int4Weight weight{.packed = bytes(padded, groups * w4a8::kGroupCols / 2, -128, 256),
                            .scales = powers_of_two(1, padded),
                            .group_scales = bytes(groups, padded, -4, 9),
                            .group_zeros = bytes(groups, padded, -60, 121),
                            .rows = n,
                            .cols = k};
    expect_the_references_result(
        W4A8Problem{{bytes(m, k, -128, 256), powers_of_two(m, 1)}, weight, {}, {}});
  }
}

INSTANTIATE_TEST_SUITE_P(On, EachIsa,
                         testing::Values(CpuIsa::portable, CpuIsa::avx2, CpuIsa::avx512,
                                         CpuIsa::avx512_bf16),
                         [](const auto& info) { return name_of(info.param); });

}  // namespace
}  // namespace octavo::cpu
