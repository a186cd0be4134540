// Test memory on either device: poisoned, with guards between its pieces.
#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "numeric/integer.hpp"
#include "numeric/view.hpp"
#include "octavo/octavo.hpp"
#include "reference/element.hpp"

#ifdef OCTAVO_TEST_CUDA
#include <cuda_runtime_api.h>
#endif

namespace octavo::test {

inline constexpr std::byte kPoison{0xFF};  // NaN in every type.

/// A fixture whose memory both the host and the device under test can reach.
class Arena : public testing::TestWithParam<DeviceKind> {
 protected:
  void SetUp() override {
    if (GetParam() == DeviceKind::cpu) {
      heap_.resize(kBytes);
      memory_ = heap_;
    } else if (!pin()) {
      GTEST_SKIP() << "needs a CUDA device";
    }
    std::ranges::fill(memory_, kPoison);
  }

  void TearDown() override {
    if (IsSkipped()) return;
    synchronize();
    for (const std::span<std::byte> guard : guards_) {
      EXPECT_EQ(std::ranges::count(guard, kPoison), std::ssize(guard)) << "a guard was overwritten";
    }
    unpin();
  }

  static Context context() { return {.kind = GetParam()}; }

  /// `bytes`, starting `misalignment` past a multiple of 256.
  std::span<std::byte> take(std::size_t bytes, std::size_t misalignment = 0) {
    const std::size_t start = round_up(used_ + kGuard, kGuard) + misalignment;
    if (start + bytes + kGuard > kBytes) throw std::length_error("the arena is full");
    guards_.push_back(memory_.subspan(used_, start - used_));
    guards_.push_back(memory_.subspan(start + bytes, kGuard));
    used_ = start + bytes;
    return memory_.subspan(start, bytes);
  }

  Matrix matrix(DType dtype, std::int64_t rows, std::int64_t cols) {
    return {take(rows * cols * size_of(dtype)).data(), dtype, rows, cols};
  }

  /// A matrix whose every element is `value(row)`.
  Matrix filled(DType dtype, std::int64_t rows, std::int64_t cols, auto value) {
    const Matrix result = matrix(dtype, rows, cols);
    for (int row = 0; row < rows; ++row) {
      for (int col = 0; col < cols; ++col) {
        reference::store(result, row, col, static_cast<float>(value(row)));
      }
    }
    return result;
  }

  Quantized quantized(std::int64_t rows, std::int64_t cols, const Block& block) {
    return {matrix(DType::fp8, rows, cols),
            matrix(DType::fp32, ceil_div(rows, block.rows), ceil_div(cols, block.cols)), block};
  }

#ifdef OCTAVO_TEST_CUDA
  static void synchronize() {
    if (GetParam() == DeviceKind::cuda) {
      ASSERT_EQ(cudaDeviceSynchronize(), cudaSuccess);
    }
  }

 private:
  bool pin() {
    void* pinned = nullptr;
    if (cudaMallocHost(&pinned, kBytes) != cudaSuccess) return false;
    memory_ = {static_cast<std::byte*>(pinned), kBytes};
    return true;
  }

  void unpin() {
    if (heap_.empty()) cudaFreeHost(memory_.data());
  }
#else
  static void synchronize() {}

 private:
  static bool pin() { return false; }
  static void unpin() {}
#endif

  static constexpr std::size_t kBytes = 4 << 20;
  static constexpr std::size_t kGuard = 256;

  std::vector<std::byte> heap_;
  std::span<std::byte> memory_;
  std::size_t used_ = 0;
  std::vector<std::span<std::byte>> guards_;
};

}  // namespace octavo::test
