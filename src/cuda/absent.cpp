// Takes the CUDA back ends' place in a build without nvcc.
#include "cuda/backend.hpp"
#include "cuda/moe/fused.hpp"
#include "octavo/error.hpp"

namespace octavo::gpu {
namespace {

[[noreturn]] void absent() {
  throw DeviceError("this build of Octavo is CPU-only; rebuild it with nvcc on the PATH");
}

}  // namespace

bool is_built() { return false; }
bool has_driver() { return false; }

// NOLINTBEGIN(readability-named-parameter)
int architecture_of(int) { absent(); }
Target target_of(int, bool) { absent(); }
bool is_capturing(const Context&) { absent(); }
void copy_to_host(std::span<std::byte>, const void*, const Context&) { absent(); }
void quantize(const ConstMatrix&, const Quantized&, const QuantizeOptions&, const Context&) {
  absent();
}
void dequantize(const ConstQuantized&, const Matrix&, const Context&) { absent(); }
void run(const SiluMulStep&, const Context&) { absent(); }
void run(const RmsNormStep&, const Context&) { absent(); }
void run(const Int8Step<ConstMatrix>&, const Context&) { absent(); }
void run(const Int8Step<Gating>&, const Context&) { absent(); }
void run(const Int8Step<Norming>&, const Context&) { absent(); }
void run(const DispatchStep&, const Context&) { absent(); }
void run(const GateStep&, const Context&) { absent(); }
void run(const CombineStep&, const Context&) { absent(); }
void run(const PaddingStep&, const Context&) { absent(); }
void run(const indexer::ScoreStep&, const Context&) { absent(); }
void run(const indexer::SelectStep&, const Context&) { absent(); }
void run(const indexer::StoreStep&, const Context&) { absent(); }
void run(const indexer::GatherStep&, const Context&) { absent(); }
void run(const records::ChooseChannelScales&, const Context&) { absent(); }
void run(const records::FillRecords&, const Context&) { absent(); }
void run(const records::EmptyRecords&, const Context&) { absent(); }
void matmul(const Problem&, const plan::Plan&, std::byte*, const Context&) { absent(); }
void moe(const MoeProblem&, const plan::FusedMoe&, std::byte*, const Context&) { absent(); }
// NOLINTEND(readability-named-parameter)

}  // namespace octavo::gpu
