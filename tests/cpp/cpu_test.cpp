// The CPU back end's threads, and its edges on exactly sized buffers, where ASan sees any overrun.
#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cmath>
#include <csignal>
#include <cstdint>
#include <numeric>
#include <random>
#include <span>
#include <stdexcept>
#include <thread>
#include <vector>

#include "cpu/backend.hpp"
#include "cpu/threads.hpp"
#include "format/qserve.hpp"
#include "numeric/int8.hpp"
#include "octavo/octavo.hpp"
#include "ops/weight.hpp"
#include "reference/element.hpp"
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

/// Linux refuses AMX to a process with a signal stack that could not hold its registers.
TEST(IsaDeathTest, FallsBackIfAmxIsRefused) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");  // A new process, which has not asked yet.
  const auto falls_back = [] {
    static std::array<std::byte, 8192> stack;
    const stack_t small{.ss_sp = stack.data(), .ss_flags = 0, .ss_size = stack.size()};
    return sigaltstack(&small, nullptr) == 0 && std::max(newest_isa(), fastest_isa()) < CpuIsa::amx;
  };
  EXPECT_EXIT(_exit(falls_back() ? 0 : 1), testing::ExitedWithCode(0), "");
}

class EachIsa : public testing::TestWithParam<CpuIsa> {
 protected:
  void SetUp() override {
    if (GetParam() > newest_isa()) GTEST_SKIP() << "needs a processor with " << name_of(GetParam());
  }

  int up_to(int most) { return 1 + static_cast<int>(random_() % most); }

  /// Some are more than a register of AMX holds.
  int any_tokens(int trial) { return up_to(trial % 5 < 3 ? 15 : 70); }

  /// Each element is `make()`.
  template <class Make>
  Matrix filled(DType dtype, std::int64_t rows, std::int64_t cols, Make make) {
    using T = decltype(make());
    auto* data = reinterpret_cast<T*>(buffers_.emplace_back(rows * cols * sizeof(T)).data());
    std::generate_n(data, rows * cols, make);
    return {data, dtype, rows, cols};
  }

  Matrix blank(Matrix shape) {
    shape.data = buffers_.emplace_back(shape.rows * shape.cols * size_of(shape.dtype)).data();
    return shape;
  }

  Matrix powers_of_two(std::int64_t rows, std::int64_t cols) {
    return filled(DType::fp32, rows, cols, [&] { return static_cast<float>(up_to(2)); });
  }

  Matrix bytes(std::int64_t rows, std::int64_t cols, int least, int count) {
    return filled(DType::int8, rows, cols,
                  [&] { return static_cast<std::int8_t>(least - 1 + up_to(count)); });
  }

  /// From -7 to 7, so that no sum is rounded. Every fourth matrix lies column by column.
  Matrix small_integers(DType dtype, std::int64_t rows, std::int64_t cols) {
    if (dtype == DType::int8) return maybe_transposed(bytes(rows, cols, -7, 15));
    const Matrix matrix = blank({nullptr, dtype, rows, cols});
    for (std::int64_t i = 0; i < rows * cols; ++i) {
      reference::store(matrix, i / cols, i % cols, static_cast<float>(up_to(15) - 8));
    }
    return maybe_transposed(matrix);
  }

  Matrix maybe_transposed(Matrix matrix) {
    if (up_to(4) == 1) {
      matrix.row_stride = 1;
      matrix.col_stride = matrix.rows;
    }
    return matrix;
  }

  /// With sums in fp32, on ragged shapes and blocks of any size.
  void expect_the_references_results(const format::Operands& operands) {
    SCOPED_TRACE(describe(operands));
    for (int trial = 0; trial < 20; ++trial) {
      const int k = trial % 2 == 0 ? up_to(1500) : 16 * up_to(80);
      const std::array widths = {up_to(20), up_to(700), 32, 128, k};
      const Block block{up_to(3), std::min(k, widths.at(up_to(widths.size()) - 1))};
      const auto blocks = ceil_div<std::int64_t>(k, block.cols);
      Problem problem = Problem::of_shape(any_tokens(trial), up_to(70), k, block, operands);
      const std::int64_t n = problem.n();
      problem.a.codes = small_integers(operands.tokens, problem.m(), k);
      if (operands.has_quantized_tokens()) problem.a.scales = powers_of_two(problem.m(), blocks);
      problem.b.codes = small_integers(operands.description().stored, n, k);
      problem.b.scales = maybe_transposed(powers_of_two(ceil_div(n, block.rows), blocks));
      problem.bias = powers_of_two(1, n);
      expect_the_references_result(problem);
    }
  }

  /// Any codes and zeros. `scale()` makes each group's scale, or its byte in the 8-bit types.
  Weights four_bit(const FourBitFormat& format, int n, int k, auto scale) {
    const DType type = format.scale_type;
    const auto groups = ceil_div<std::int64_t>(k, format.group_size);
    FourBit stored{bytes(n, ceil_div(k, 2), -128, 256), blank({nullptr, type, n, groups})};
    for (std::int64_t i = 0; i < n * groups; ++i) {
      if (size_of(type) == 1) {
        static_cast<std::uint8_t*>(stored.scales.data)[i] = static_cast<std::uint8_t>(scale());
      } else {
        reference::store(stored.scales, i / groups, i % groups, static_cast<float>(scale()));
      }
    }
    if (format.has_zeros) stored.zeros = bytes(n, groups, 0, 16);
    if (type == DType::fp8) stored.global_scales = powers_of_two(n, 1);
    const Repacked shapes = repacked_shapes(format, n, k);
    const Repacked out{blank(shapes.records), blank(shapes.channel_scales)};
    return ops::check_matrix("b", repack(format, k, stored, out));
  }

  /// Scales have so few bits that no sum is rounded.
  void expect_the_references_result(const FourBitFormat& format, DType tokens, int m, int n,
                                    int k) {
    SCOPED_TRACE(testing::Message()
                 << name_of(tokens) << " by " << name_of(format.scale_type) << " scales for each "
                 << format.group_size << ", zeros " << format.has_zeros);
    const Weights b = four_bit(format, n, k, [&] {
      if (format.scale_type == DType::e8m0) return 125 + up_to(3);
      return format.scale_type == DType::fp8 ? 0x30 + 4 * up_to(4) : up_to(7) - 4;
    });
    Tokens a{{small_integers(tokens, m, k), {}, {1, k}}};
    if (tokens == DType::fp8) a.scales = powers_of_two(m, 1);
    expect_the_references_result({a, b, {}, powers_of_two(1, n)});
  }

  /// As one problem, and with its rows in two groups.
  static void expect_the_references_result(Problem problem) {
    const int m = problem.m();
    SCOPED_TRACE(testing::Message() << m << " x " << problem.n() << " x " << problem.k()
                                    << " in blocks of " << problem.b.block.cols);
    const auto results_of = [&](const auto& multiply) {
      std::vector<float> results(std::size_t{1} * m * problem.n());
      problem.out = {results.data(), DType::fp32, m, problem.n()};
      multiply();
      return results;
    };
    const Host host(GetParam(), {});
    const auto want = results_of([&] { reference::matmul(problem); });
    EXPECT_EQ(results_of([&] { matmul({&problem, 1}, host); }), want);
    if (m < 3) return;
    const auto rows = [&](int first, int end) {
      return problem.of({.expert = 0, .first_row = first, .rows = end - first});
    };
    EXPECT_EQ(results_of([&] { matmul(std::array{rows(0, m / 3), rows(m / 3, m)}, host); }), want);
  }

  /// Rows that start with a random largest value, and go on with those around each tie between two
  /// of `levels`. Only there can a quotient that is not quite division's change a code.
  Matrix around_ties(std::span<const float> levels, const auto& scale_of) {
    constexpr int kRows = 2000;
    constexpr int kNeighbours = 2;
    std::vector<float> values;
    for (int row = 0; row < kRows; ++row) {
      const float amax =
          from_bits(to_bits(0x1p-70F) + random_() % (to_bits(0x1p127F) - to_bits(0x1p-70F)));
      values.push_back(amax);
      values.push_back(-0.0F);
      for (std::size_t i = 1; i < levels.size(); ++i) {
        const std::uint32_t tie = to_bits((levels[i - 1] + levels[i]) / 2 * scale_of(amax));
        for (std::uint32_t bits = tie - kNeighbours; bits <= tie + kNeighbours; ++bits) {
          values.push_back(up_to(2) == 1 ? from_bits(bits) : -from_bits(bits));
        }
      }
    }
    auto next = values.begin();
    return filled(DType::fp32, kRows, std::ssize(values) / kRows, [&] { return *next++; });
  }

 private:
  std::mt19937 random_{5};
  std::vector<std::vector<std::byte>> buffers_;
};

/// A quantiser's results, with a scale for each row.
struct Rows {
  Rows(const ConstMatrix& x, DType dtype)
      : bytes(x.rows * x.cols),
        floats(x.rows),
        codes(bytes.data(), dtype, x.rows, x.cols),
        scales(floats.data(), DType::fp32, x.rows, 1) {}

  std::vector<std::uint8_t> bytes;
  std::vector<float> floats;
  Matrix codes;
  Matrix scales;
};

TEST_P(EachIsa, RoundsToFp8AsDivisionDoes) {
  const QuantizeOptions options{.floor = kSmallestFloor};
  std::vector<float> levels(0x7F);
  std::ranges::generate(levels, [code = Fp8::Code{}]() mutable { return Fp8::decode(code++); });
  const ConstMatrix x = around_ties(levels, [&](float amax) { return block_scale(amax, options); });
  const Rows got(x, DType::fp8);
  const Rows want(x, DType::fp8);
  quantize(x, {got.codes, got.scales, {1, x.cols}}, options, Host(GetParam(), {}));
  reference::quantize(x, {want.codes, want.scales, {1, x.cols}}, options);
  EXPECT_EQ(got.bytes, want.bytes);
}

TEST_P(EachIsa, RoundsToInt8AsDivisionDoes) {
  std::vector<float> levels(128);
  std::iota(levels.begin(), levels.end(), 0.0F);
  const ConstMatrix x = around_ties(levels, [](float amax) { return amax / int8::kInt8Max; });
  const Rows got(x, DType::int8);
  const Rows want(x, DType::int8);
  run(Int8Step<ConstMatrix>{x, {got.codes, got.scales}, kSmallestFloor}, Host(GetParam(), {}));
  reference::run(Int8Step<ConstMatrix>{x, {want.codes, want.scales}, kSmallestFloor});
  EXPECT_EQ(got.bytes, want.bytes);
}

TEST_P(EachIsa, MultipliesEveryFormatWithinItsBuffers) {
  for (std::size_t index = 0; index < format::kCount; ++index) {
    const format::Description& description = format::kDescriptions.at(index);
    if (description.is_packed()) continue;
    for (const DType tokens : {description.byte_tokens, DType::bf16, DType::fp16, DType::fp32}) {
      const format::Operands operands{static_cast<Format>(index), tokens};
      if (!operands.has_exact_sums()) expect_the_references_results(operands);
    }
  }
}

TEST_P(EachIsa, MultipliesInt8WithinItsBuffers) {
  for (int trial = 0; trial < 30; ++trial) {
    const int m = any_tokens(trial);
    const int n = up_to(70);
    const int k = trial % 2 == 0 ? up_to(2500) : 16 * up_to(150);
    const int block_rows = std::min(n, trial % 3 == 0 ? up_to(70) : 1);
    const auto scales = [&](std::int64_t rows) {
      return filled(DType::fp32, rows, 1, [&] { return 1 / static_cast<float>(up_to(1000)); });
    };
    const auto codes = [&](std::int64_t rows) {
      return maybe_transposed(bytes(rows, k, -128, 256));
    };
    const Quantized weight{codes(n), scales(ceil_div(n, block_rows)), {block_rows, k}};
    expect_the_references_result(
        {{{codes(m), scales(m), {1, k}}}, Weight::int8(weight).parts(), {}, powers_of_two(1, n)});
  }
}

/// Products of bytes saturate in some instructions, and others take one side as unsigned.
TEST_P(EachIsa, SumsTheLargestInt8ProductsExactly) {
  constexpr int kCols = int8::kMaxCols;
  const auto extremes = [&](int rows) {
    const auto code = [i = 0]() mutable -> std::int8_t {
      return i++ / kCols % 2 == 0 ? -128 : 127;
    };
    return Quantized{filled(DType::int8, rows, kCols, code), powers_of_two(rows, 1), {1, kCols}};
  };
  for (const int m : {2, 16}) {
    expect_the_references_result({{extremes(m)}, Weight::int8(extremes(2)).parts(), {}, {}});
  }
}

TEST_P(EachIsa, MultipliesW4A8WithinItsBuffers) {
  for (int trial = 0; trial < 30; ++trial) {
    const int m = any_tokens(trial);
    const int n = up_to(70);
    const int k = up_to(700);
    const int padded = round_up(n, qserve::kPackSide);
    const std::int64_t groups = ceil_div(k, qserve::kGroupCols);
    const Int4Weight weight{.packed = bytes(padded, groups * qserve::kGroupCols / 2, -128, 256),
                            .scales = powers_of_two(1, padded),
                            .group_scales = bytes(groups, padded, -4, 9),
                            .group_zeros = bytes(groups, padded, -60, 121),
                            .rows = n,
                            .cols = k};
    expect_the_references_result({{{bytes(m, k, -128, 256), powers_of_two(m, 1), {1, k}}},
                                  ops::check_matrix("b", Weight::qserve(weight)),
                                  {},
                                  {}});
  }
}

constexpr std::array kRecordTokens = {DType::fp8, DType::bf16, DType::fp16, DType::fp32};

/// One for each layout of a record, and groups that are no power of two.
std::vector<FourBitFormat> four_bit_formats() {
  std::vector formats = {FourBitFormat::mxfp4(), FourBitFormat::nvfp4()};
  for (const DType type : {DType::bf16, DType::fp16, DType::fp32}) {
    for (const int group_size : {16, 32, 48, 64, 128, 384, 9999}) {
      formats.push_back(FourBitFormat::int4(group_size, type, false));
      formats.push_back(FourBitFormat::int4(group_size, type, true));
    }
  }
  return formats;
}

TEST_P(EachIsa, MultipliesRecordsWithinTheirBuffers) {
  for (const FourBitFormat& format : four_bit_formats()) {
    for (const DType tokens : kRecordTokens) {
      const int k = up_to(4) == 1 ? 16 * up_to(40) : up_to(640);
      expect_the_references_result(format, tokens, up_to(14), up_to(70), k);
    }
  }
}

TEST_P(EachIsa, MultipliesRecordsInSeveralTilesAndPanels) {
  expect_the_references_result(FourBitFormat::nvfp4(), DType::fp8, 270, 17, 1100);
  expect_the_references_result(FourBitFormat::mxfp4(), DType::bf16, 3, 600, 300);
  expect_the_references_result(FourBitFormat::int4(128, DType::fp16, true), DType::fp16, 60, 70,
                               1300);
}

/// The tokens are an identity matrix, so each result is one weight.
TEST_P(EachIsa, KeepsTheValueOfEveryCodeAndScale) {
  constexpr int kCols = 128;
  const auto expect_values = [&](const FourBitFormat& format, auto scale) {
    const Weights b = four_bit(format, 128, kCols, scale);
    for (const DType tokens : {DType::bf16, DType::fp32}) {
      const Matrix x = blank({nullptr, tokens, kCols, kCols});
      for (int i = 0; i < kCols; ++i) reference::store(x, i, i, 1);
      expect_the_references_result({{{x, {}, {1, kCols}}}, b, {}, {}});
    }
  };
  int count = 0;
  expect_values(FourBitFormat::nvfp4(), [&] { return count++ % 127; });
  expect_values(FourBitFormat::mxfp4(), [&] { return count++ / 2 % 253; });
  for (const DType type : {DType::bf16, DType::fp16, DType::fp32}) {
    expect_values(FourBitFormat::int4(16, type, true), [&] {
      return std::ldexp(static_cast<float>(up_to(1 << 24) - (1 << 23)), -8 - up_to(40));
    });
  }
}

TEST_P(EachIsa, GivesARowTheSameBitsInAnyBatchOfRecords) {
  constexpr int kRows = 140;
  constexpr int kChannels = 20;
  constexpr int kCols = 1500;
  const auto any = [&] { return static_cast<float>(up_to(2001) - 1001) / 999; };
  const Weights b = four_bit(FourBitFormat::int4(64, DType::fp32, true), kChannels, kCols, any);
  for (const DType tokens : {DType::bf16, DType::fp16}) {
    const Matrix x = blank({nullptr, tokens, kRows, kCols});
    for (int i = 0; i < kRows * kCols; ++i) reference::store(x, i / kCols, i % kCols, any());
    const auto first_row = [&](int m) {
      std::vector<float> results(std::size_t{kChannels} * m);
      const Problem problem{{{slice_rows(x, 0, m), {}, {1, kCols}}},
                            b,
                            {results.data(), DType::fp32, m, kChannels},
                            {}};
      matmul({&problem, 1}, Host(GetParam(), {}));
      results.resize(kChannels);
      return results;
    };
    for (const int m : {2, 4, 5, kRows}) EXPECT_EQ(first_row(m), first_row(1)) << m << " rows";
  }
}

INSTANTIATE_TEST_SUITE_P(On, EachIsa,
                         testing::Values(CpuIsa::portable, CpuIsa::avx2, CpuIsa::avx512,
                                         CpuIsa::avx512_bf16, CpuIsa::amx),
                         [](const auto& info) { return name_of(info.param); });

}  // namespace
}  // namespace octavo::cpu
