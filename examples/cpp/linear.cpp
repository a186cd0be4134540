// A linear layer in FP8. This one runs on the CPU; for a GPU, use device memory and pass
// `octavo::Context::cuda(device, stream)` last in each call.
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <iostream>
#include <octavo/octavo.hpp>
#include <vector>

int main() try {
  using octavo::DType;
  constexpr std::int64_t kM = 4;
  constexpr std::int64_t kN = 256;
  constexpr std::int64_t kK = 512;
  const std::vector<float> activations(kM * kK, 0.5F);
  const std::vector<float> weights(kN * kK, 0.25F);

  // Once, when the model loads.
  std::vector<std::uint8_t> codes(kN * kK);
  std::vector<float> scales((kN / 128) * (kK / 128));
  const octavo::Quantized w{.codes = {codes.data(), DType::fp8, kN, kK},
                            .scales = {scales.data(), DType::fp32, kN / 128, kK / 128},
                            .block = {128, 128}};
  octavo::quantize({weights.data(), DType::fp32, kN, kK}, w);

  const octavo::ConstMatrix x{activations.data(), DType::fp32, kM, kK};
  std::vector<std::byte> workspace(octavo::linear_workspace_bytes(x, w));
  std::vector<float> y(kM * kN);
  octavo::linear(x, w, {y.data(), DType::fp32, kM, kN}, workspace);

  const float exact = 0.5F * 0.25F * kK;
  std::cout << "y = " << y.back() << ", unquantised " << exact << '\n';
  return std::abs(y.back() - exact) < 1e-3F ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
