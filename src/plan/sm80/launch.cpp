#include "plan/sm80/launch.hpp"

#include <algorithm>
#include <array>
#include <map>
#include <numeric>
#include <sstream>

#include "plan/cost.hpp"
#include "plan/sm80/cost_model.hpp"

namespace octavo::plan::sm80 {
namespace {

/// mma.sync rounds its running sum towards zero, by up to 2^-24 of it for each value of K. The
/// bound on the error leaves room for so many values, with 8-bit tokens and with 16-bit ones.
bool allows_running_sums(const Request& request) {
  return request.k <= (request.operands.has_quantized_tokens() ? 32'768 : 131'072);
}

/// Under `batch_invariant`, all the kernels that suit a request take the same steps along K.
bool can_scale(const Kernel& kernel, const Request& request) {
  if (request.operands.has_exact_sums()) return true;
  if (kernel.scaling == Scaling::weights) return allows_running_sums(request);
  if (kernel.mainloop == Mainloop::promoting) {
    // These tiles have one height, so they cannot serve every batch alike.
    return allows_running_sums(request) && !request.batch_invariant && !request.scales_once() &&
           request.values_share_scale(kernel.depth());
  }
  if (kernel.scaling != Scaling::partial_sums &&
      (request.batch_invariant || !allows_running_sums(request))) {
    return false;
  }
  if (kernel.scaling == Scaling::epilogue) return request.scales_once();
  return request.channels_share_scale(kernel.channels_per_scale) &&
         (kernel.scale_steps == 1) == request.values_share_scale(kernel.depth());
}

bool suits(const Kernel& kernel, const Request& request) {
  const Work other_work = request.is_grouped() ? Work::dense : Work::grouped;
  if (kernel.operands != request.operands || kernel.work == other_work) return false;
  if (kernel.mainloop == Mainloop::interleaved && request.k <= kernel.depth()) return false;
  return can_scale(kernel, request);
}

int scale_bytes(const Kernel& kernel, const Request& request) {
  if (kernel.mainloop == Mainloop::records) {
    return kWarpChannels / records::kRows * request.records.group_bytes;
  }
  if (kernel.scales_sums()) return kernel.scale_steps * kWarpScaleBytes;
  if (request.scales_once()) return 0;
  return kernel.depth() / std::gcd(request.block_cols, kernel.depth()) * kWarpScaleBytes;
}

/// Every request has plans within the 99 KB of sm86 and sm89. An A100 has room for more. The sm80
/// back end never takes more than an A100 has, so that a test on an H100 sees an A100's plans.
int most_shared_bytes(const Target& target) {
  constexpr int kA100Bytes = 164 * 1024;
  const int most = target.backend == Backend::sm80 ? kA100Bytes : target.shared_bytes;
  return std::min(target.shared_bytes, most) - kReservedBytesPerBlock;
}

/// The widths and splits that are worth weighing where both are free.
constexpr std::array kWarpCounts = {1, 2, 3, 4, 6, 8, 12, 16};

/// Calls `visit(slice_warps, split)` for each way to arrange a block's warps.
void for_each_arrangement(const Kernel& kernel, const Request& request, int most_split,
                          auto visit) {
  const int least = kernel.least_slice_warps();
  if (kernel.channels != kAnyWidth) {
    for (int split = 1; split <= std::min(most_split, kernel.resident_warps() / least); ++split) {
      visit(least, split);
    }
    return;
  }
  for (const int width : kWarpCounts) {
    if (width < least) continue;
    for (const int split : kWarpCounts) {
      if (split <= most_split && width * split <= kernel.resident_warps()) visit(width, split);
    }
    if (width * kWarpChannels >= request.n) break;
  }
}

std::vector<Choice> all_choices(const Request& request) {
  std::vector<Choice> choices;
  for (int index = 0; index < kKernelCount; ++index) {
    const Kernel& kernel = kKernels.at(index);
    if (!suits(kernel, request)) continue;
    const int k_blocks = ceil_div(request.k, kernel.depth());
    const int scales = scale_bytes(kernel, request);
    for_each_arrangement(
        kernel, request, request.may_split() ? k_blocks : 1, [&](int width, int split) {
          const int most_in_flight = std::min(kernel.most_in_flight(), ceil_div(k_blocks, split));
          for (int in_flight = 1; in_flight <= most_in_flight; ++in_flight) {
            const Choice choice{index, width, split, in_flight + kernel.idle_stages(), scales};
            if (choice.shared_bytes() <= most_shared_bytes(request.target))
              choices.push_back(choice);
          }
        });
  }
  return choices;
}

Request with_channels(Request request, int channels) {
  request.n = channels;
  return request;
}

/// The channels that do not fit in whole waves. A wave of smaller tiles is too short to matter.
int channels_left_over(const Request& request, const Choice& choice) {
  constexpr int kLargeTileTokens = 128;
  if (choice.shape().tokens < kLargeTileTokens) return 0;
  const TileGrid grid = choice.grid(request.m, request.n, request.k);
  const int in_last_wave = grid.paired_tiles(Multicast::none) % request.sms;
  const int columns = grid.channel_tiles - ceil_div(in_last_wave, grid.token_tiles);
  return columns > 0 && in_last_wave > 0 ? request.n - columns * grid.tile_channels : 0;
}

Launch dense_launch(const Request& request, const Choice& choice) {
  const int tiles = choice.grid(request.m, request.n, request.k).paired_tiles(Multicast::none);
  return {.choice = choice,
          .blocks = request.blocks_for(tiles),
          .microseconds = static_cast<float>(predict_microseconds(request, choice))};
}

Launch fastest(const Request& request, const std::vector<Choice>& choices) {
  std::vector<Launch> launches(choices.size());
  std::ranges::transform(choices, launches.begin(),
                         [&](const Choice& choice) { return dense_launch(request, choice); });
  return std::ranges::min(launches, {}, &Launch::microseconds);
}

std::vector<Launch> dense_launches(const Request& request) {
  constexpr float kMargin = 1.02F;  // A tail that gains less is within the model's error.
  // A tail takes one of these too: its own width says nothing of where the weights' blocks end.
  const std::vector<Choice> choices = all_choices(request);
  std::map<int, Launch> tails;  // By their channels.
  std::vector<Launch> launches;
  for (const Choice& choice : choices) {
    launches.push_back(dense_launch(request, choice));
    const int channels = channels_left_over(request, choice);
    if (channels == 0) continue;
    if (!tails.contains(channels))
      tails[channels] = fastest(with_channels(request, channels), choices);
    const Launch& tail = tails.at(channels);
    Launch both = dense_launch(with_channels(request, request.n - channels), choice);
    both.tail = {channels, tail.choice, tail.blocks};
    both.microseconds = kMargin * (both.microseconds + tail.microseconds);
    launches.push_back(both);
  }
  return launches;
}

/// Plans as if the rows were spread evenly. The blocks take turns at whatever tiles there are.
std::vector<Launch> grouped_launches(Request request) {
  request.experts = std::min(request.experts, request.m);
  request.m = ceil_div(request.m, request.experts);
  std::vector<Launch> launches;
  for (const Choice& choice : all_choices(request)) {
    const std::int64_t resident = std::int64_t{request.sms} * choice.resident_blocks(request);
    launches.push_back({.choice = choice,
                        .grouped = true,
                        .blocks = request.blocks_for(resident),
                        .microseconds = static_cast<float>(predict_microseconds(request, choice))});
  }
  return launches;
}

void describe(const Choice& choice, int blocks, std::ostream& text) {
  const Kernel& kernel = choice.shape();
  text << "tile=" << kernel.tokens << 'x' << choice.channels() << " scales=";
  if (kernel.mainloop == Mainloop::records) {
    text << "records";
  } else if (const int scales = choice.stage_scales(); scales == 0) {
    text << "epilogue";
  } else {
    text << kernel.channels_per_scale << 'x' << kernel.depth() / scales;
  }
  if (kernel.scaling == Scaling::running_sums) text << " rescaling";
  if (kernel.mainloop == Mainloop::promoting) text << " promoting";
  text << " split=" << choice.split << " stages=" << choice.stages << " blocks=" << blocks
       << " shared=" << choice.shared_bytes();
}

}  // namespace

std::vector<Launch> launches_for(const Request& request) {
  auto launches = request.is_grouped() ? grouped_launches(request) : dense_launches(request);
  const double quantizer = quantizer_microseconds(request, Costs{}.launch_microseconds);
  for (Launch& launch : launches) launch.microseconds += static_cast<float>(quantizer);
  return launches;
}

std::string describe(const Launch& launch) {
  std::ostringstream text;
  text << "sm80 " << (launch.grouped ? "grouped " : "pipelined ")
       << describe(launch.choice.shape().operands) << ' ';
  describe(launch.choice, launch.blocks, text);
  text << " workspace=0";
  if (const Tail& tail = launch.tail; tail.channels > 0) {
    text << ", then the last " << tail.channels << " channels with ";
    describe(tail.choice, tail.blocks, text);
  }
  return text.str();
}

}  // namespace octavo::plan::sm80
