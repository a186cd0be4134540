// The indexer. Its products are those of the FP8 matmul, with heads as tokens and keys as channels.
#include <algorithm>
#include <array>
#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "cpu/backend.hpp"
#include "cpu/kernels.hpp"
#include "cpu/scratch.hpp"
#include "cpu/threads.hpp"
#include "numeric/scale.hpp"
#include "reference/reference.hpp"

namespace octavo::cpu {
namespace {

using namespace indexer;

constexpr int kTaskKeys = 512;  // Their products then stay in L2.

/// Keeps a task's matmul on the thread that has the task.
class ThisThread : public Executor {
 public:
  int threads() const override { return 1; }
  void run(int /*count*/, const std::function<void()>& work) override { work(); }
};

class Scorer {
 public:
  Scorer(const ScoreStep& step, const Host& host) : step_(step), host_(host, thread_) {}

  /// For up to `kTaskKeys` of the row's keys, from the one at `first` in its range.
  void score(int row, int first) {
    const Range range = step_.ranges.of_row(row);
    const int count = std::min(range.length - first, kTaskKeys);
    gather(row / step_.ranges.tokens(), range.start + first, count);
    multiply(row, count);

    std::array<float, kMostHeads> weights{};
    const RowKernels& rows = host_.kernels.rows;
    rows.load(step_.queries.weights, {row}, std::span(weights).first(step_.heads()));
    std::array<float, kTaskKeys> buffer{};
    const auto scores = std::span(buffer).first(count);
    for (std::ptrdiff_t head = 0; head < step_.heads(); ++head) {
      rows.add_rectified(scores, &products_[head * count], weights.at(head));
    }
    std::ranges::transform(scores, scales_, scores.begin(), std::multiplies());

    const At at{row, step_.first_column(range) + first};
    if (step_.writes_merits()) {
      std::ranges::transform(scores, element<std::uint32_t>(step_.out, row, at.col), merit_of);
    } else {
      rows.store(step_.out, at, scores);
    }
  }

 private:
  void gather(int request, int first, int count) {
    const std::ptrdiff_t width = step_.keys.width();
    for (int i = 0; i < count; ++i) {
      const Slot slot = step_.keys.find(request, first + i);
      std::copy_n(step_.keys.codes_at(slot), width, &codes_[i * width]);
      scales_.at(i) = *step_.keys.scale_at(slot);
    }
  }

  void multiply(int row, int count) {
    static constexpr float kOne = 1;
    const int heads = step_.heads();
    const int width = step_.keys.width();
    Problem problem = Problem::of_shape(heads, count, width, {count, width});
    problem.a.codes = slice_rows(step_.queries.codes, std::int64_t{row} * heads, heads);
    problem.a.scales = {&kOne, DType::fp32, heads, 1, 0};
    problem.b.codes.data = codes_.data();
    problem.b.scales = {&kOne, DType::fp32, 1, 1};
    problem.out = {products_.data(), DType::fp32, heads, count};
    matmul({&problem, 1}, host_);
  }

  const ScoreStep& step_;
  ThisThread thread_;
  Host host_;
  Scratch<std::uint8_t> codes_{std::size_t{kTaskKeys} * kMostWidth};
  Scratch<float> products_{std::size_t{kTaskKeys} * kMostHeads};
  std::array<float, kTaskKeys> scales_{};
};

/// Returns how many positions it wrote.
int select_row(const SelectStep& step, int row, std::vector<std::uint32_t>& sorted) {
  const int length = step.ranges.of_row(row).length;
  if (length <= step.k()) {
    for (int i = 0; i < length; ++i) *element<int>(step.out, row, i) = i;
    return length;
  }
  const std::span merits(element<std::uint32_t>(step.merits, row, 0), length);
  sorted.assign(merits.begin(), merits.end());
  const auto last = sorted.begin() + step.k() - 1;
  std::ranges::nth_element(sorted, last, std::greater());
  std::ptrdiff_t ties = std::count(sorted.begin(), last + 1, *last);
  for (int position = 0, taken = 0; taken < step.k(); ++position) {
    if (merits[position] > *last || (merits[position] == *last && ties-- > 0)) {
      *element<int>(step.out, row, taken++) = position;
    }
  }
  return step.k();
}

}  // namespace

void run(const ScoreStep& step, const Host& host) {
  std::vector<std::int64_t> first_tasks = {0};
  for (int row = 0; row < step.ranges.rows(); ++row) {
    first_tasks.push_back(first_tasks.back() + ceil_div(step.ranges.of_row(row).length, kTaskKeys));
  }
  share_out(host.executor, first_tasks.back(), [&](Tasks& tasks) {
    Scorer scorer(step, host);
    int row = 0;
    while (const auto task = tasks.next()) {
      while (*task >= first_tasks[row + 1]) ++row;
      scorer.score(row, static_cast<int>(*task - first_tasks[row]) * kTaskKeys);
    }
  });
}

void run(const SelectStep& step, const Host& host) {
  for_each_range(host.executor, step.out.rows, step.merits.cols, [&](auto first, auto end) {
    std::vector<std::uint32_t> sorted;
    for (auto row = static_cast<int>(first); row < end; ++row) {
      for (int i = select_row(step, row, sorted); i < step.k(); ++i) {
        *element<int>(step.out, row, i) = -1;
      }
    }
  });
}

void run(const StoreStep& step, const Host& host) {
  const int width = step.pages.width();
  for_each_range(host.executor, step.keys.rows, width, [&](std::int64_t first, std::int64_t end) {
    for (std::int64_t row = first; row < end; ++row) {
      const std::int64_t index = load_index(step.slots, 0, row);
      if (index < 0) continue;
      const Slot slot = step.pages.slot_at(index);
      const Run key{step.keys, {row}, width};
      const float scale = block_scale(host.kernels.rows.amax(key, 0), step.options);
      host.kernels.rows.encode(key, scale, {step.pages.codes_at(slot), DType::fp8, 1, width}, {});
      *step.pages.scale_at(slot) = scale;
    }
  });
}

// It only copies, and the scoring that follows takes thousands of times as long.
void run(const GatherStep& step, const Host& /*host*/) { reference::run(step); }

}  // namespace octavo::cpu
