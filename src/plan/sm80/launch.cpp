#include "plan/sm80/launch.hpp"

#include <algorithm>
#include <cmath>
#include <sstream>

#include "plan/cost.hpp"

namespace octavo::plan::sm80 {
namespace {

/// mma.sync rounds its running sum towards zero, by up to 2^-24 of it for each value of K.
bool may_rescale(const Request& request) {
  constexpr int kLongestK = 32'768;
  return !request.batch_invariant && request.k > kBlockK && request.k <= kLongestK;
}

/// All the plans of a problem take the same steps along K, so they give the same bits unless they
/// split K or rescale.
bool suits(const Kernel& kernel, const Request& request) {
  if (kernel.format != request.operands.weights || !request.operands.has_quantized_tokens() ||
      kernel.grouped != (request.experts > 0))
    return false;
  if (kernel.is_w4a8()) return true;
  if (kernel.rescales && !may_rescale(request)) return false;
  return request.channels_share_scale(kernel.channels_per_scale) &&
         (kernel.k_per_scale == kBlockK) == request.values_share_scale(kBlockK);
}

/// Every request has plans within the 99 KB of sm86 and sm89. An A100 has room for more, and no
/// GPU is given more than an A100 has, so that a test on an H100 sees an A100's plans.
int most_shared_bytes(const Request& request) {
  constexpr int kA100Bytes = 164 * 1024;
  return std::min(request.target.shared_bytes, kA100Bytes) - kReservedBytesPerBlock;
}

/// What one matrix of weights meets.
struct Load {
  double token_tiles;
  double tokens;  ///< That are multiplied, in each tile.
  double weight_reads;
};

/// Experts' loads vary about `m`. The tiles of a tall one follow each other, so each reads the
/// weights from memory again, and a grouped tile multiplies only the tokens that it has.
Load load_of(const Request& request, const Kernel& kernel) {
  const double m = request.m;
  const double most = kernel.tokens;
  if (!kernel.grouped) return {std::ceil(m / most), most, 1};
  const double tiles = std::max(1.0, 0.6 + m / most);
  return {tiles, std::min(most, m / tiles + kMmaTokens), tiles};
}

/// A scheduler's time for one warp's share of a tile.
double warp_microseconds(const Kernel& kernel, double tokens, int rounds) {
  const double fixed = 0.42 + 0.0077 * tokens;
  if (kernel.is_w4a8()) return fixed + rounds * (0.138 + 0.0033 * tokens);
  const double token = kernel.channels_per_scale == 1 ? 0.0088 : 0.0080;
  const double round = 0.206 + token * tokens + 0.016 * kernel.turns();
  return fixed + (kernel.rescales ? 1.2 + 0.89 * rounds * round : rounds * round);
}

/// Fitted to an H100. The other GPUs' SMs are built alike, and only the ranking matters.
double predict_microseconds(const Request& request, const Choice& choice) {
  constexpr double kBytesPerSm = 20'400;  // From memory, each microsecond.
  constexpr double kTripToMemory = 0.575;
  constexpr double kEachByteInFlight = 1e-6;  // The first stage waits behind the others.

  const Kernel& kernel = choice.shape();
  const TileGrid grid = grid_of(choice, request.m, request.n, request.k);
  const int experts = std::max(request.experts, 1);
  const Load load = load_of(request, kernel);
  const double tiles = load.token_tiles * grid.channel_tiles * experts;
  const double blocks = std::ceil(tiles / request.sms);  // On the busiest SM.
  const double resident = std::min<double>(blocks, resident_blocks(request, choice));
  const double waves = kernel.grouped ? blocks / resident : std::ceil(blocks / resident);
  const int rounds = ceil_div(grid.k_blocks, choice.split);
  const int in_flight = choice.layout().in_flight;

  constexpr double kIdleShare = 0.59;  // Of one warp's time, in each wave.
  const double warp = warp_microseconds(kernel, load.tokens, rounds);
  const double computing =
      warp * (std::ceil(blocks * choice.warps() / kSchedulers) + kIdleShare * waves);
  const double waiting = waves * rounds * kTripToMemory / in_flight;
  const double weight_bytes = load.weight_reads * experts * request.n * grid.k_blocks *
                              kernel.weight_code_bytes() / kWarpChannels;
  const double reading = weight_bytes / request.sms / kBytesPerSm;
  const double bytes_in_flight = resident * in_flight * choice.warps() * kernel.weight_code_bytes();
  // The three overlap, but not perfectly where two come close.
  const double longest =
      std::sqrt(std::hypot(computing * computing, waiting * waiting, reading * reading));
  return longest + kEachByteInFlight * bytes_in_flight;
}

Request with_channels(Request request, int channels) {
  request.n = channels;
  return request;
}

double predict_launches(const Request& request, const Choice& main, const Tail& tail) {
  constexpr double kSecondLaunch = 4;
  constexpr double kMargin = 1.02;  // A smaller gain is within the model's error.
  if (tail.channels == 0) return predict_microseconds(request, main);
  const double both =
      predict_microseconds(with_channels(request, request.n - tail.channels), main) +
      predict_microseconds(with_channels(request, tail.channels), tail.choice);
  return kMargin * both + kSecondLaunch;
}

Choice fastest(const Request& request, const std::vector<Choice>& choices) {
  return std::ranges::min(
      choices, {}, [&](const Choice& choice) { return predict_microseconds(request, choice); });
}

/// The channels that do not fit in whole waves. A wave of smaller tiles is too short to matter.
int channels_left_over(const Request& request, const Choice& choice) {
  constexpr int kLargeTileTokens = 128;
  if (choice.shape().tokens < kLargeTileTokens) return 0;
  const TileGrid grid = grid_of(choice, request.m, request.n, request.k);
  const int tiles = grid.paired_tiles(Multicast::none);
  const int in_last_wave = tiles % request.sms;
  const int columns = grid.channel_tiles - ceil_div(in_last_wave, grid.token_tiles);
  return columns > 0 && in_last_wave > 0 ? request.n - columns * grid.tile_channels : 0;
}

void describe(const Choice& choice, int blocks, std::ostream& text) {
  const Kernel& kernel = choice.shape();
  text << "tile=" << kernel.tokens << 'x' << kernel.channels;
  if (kernel.is_w4a8()) {
    text << " w4a8";
  } else {
    text << " scales=" << kernel.channels_per_scale << 'x' << kernel.k_per_scale;
  }
  if (kernel.rescales) text << " rescaling";
  text << " split=" << choice.split << " stages=" << choice.stages << " blocks=" << blocks
       << " shared=" << choice.shared_bytes();
}

std::vector<Choice> all_choices(const Request& request) {
  const int k_blocks = ceil_div(request.k, kBlockK);
  // Splitting changes the order of the sums, and the best split depends on M.
  const int most_split = request.may_split() ? k_blocks : 1;
  std::vector<Choice> choices;
  for (int kernel = 0; kernel < kKernelCount; ++kernel) {
    if (!suits(kKernels.at(kernel), request)) continue;
    const Kernel& shape = kKernels.at(kernel);
    for (int split = 1; split <= std::min(most_split, shape.most_slices()); ++split) {
      for (int in_flight = 1;
           in_flight <= std::min(shape.most_in_flight(), ceil_div(k_blocks, split)); ++in_flight) {
        const Choice choice{kernel, split, in_flight + shape.idle_stages()};
        if (choice.shared_bytes() <= most_shared_bytes(request)) choices.push_back(choice);
      }
    }
  }
  return choices;
}

/// The blocks of a dense launch for so many channels.
int blocks_for(const Request& request, const Choice& choice, int channels) {
  const TileGrid grid = grid_of(choice, request.m, channels, request.k);
  return request.blocks_for(grid.paired_tiles(Multicast::none));
}

/// Plans as if the rows were spread evenly. The blocks take turns at whatever tiles there are.
std::vector<Launch> grouped_launches(Request request) {
  request.experts = std::min(request.experts, request.m);
  request.m = ceil_div(request.m, request.experts);
  std::vector<Launch> launches;
  for (const Choice& choice : all_choices(request)) {
    const int blocks =
        request.blocks_for(std::int64_t{request.sms} * resident_blocks(request, choice));
    launches.push_back(
        {choice, blocks, {}, static_cast<float>(predict_microseconds(request, choice))});
  }
  return launches;
}

}  // namespace

std::vector<Launch> launches_for(const Request& request) {
  constexpr double kQuantizerLaunch = 2;
  if (request.is_grouped()) return grouped_launches(request);
  // A tail takes one of these too: its own width says nothing of where the weights' blocks end.
  const std::vector<Choice> choices = all_choices(request);
  std::vector<Launch> launches;
  const auto offer = [&](const Choice& main, const Tail& tail) {
    const double time =
        predict_launches(request, main, tail) + quantizer_microseconds(request, kQuantizerLaunch);
    launches.push_back({main, blocks_for(request, main, request.n - tail.channels), tail,
                        static_cast<float>(time)});
  };
  for (const Choice& main : choices) {
    offer(main, {});
    if (const int channels = channels_left_over(request, main); channels > 0) {
      const Choice tail = fastest(with_channels(request, channels), choices);
      offer(main, {channels, tail, blocks_for(request, tail, channels)});
    }
  }
  return launches;
}

TileGrid grid_of(const Choice& choice, int m, int n, int k, int first_channel) {
  const Kernel& kernel = choice.shape();
  TileGrid grid = TileGrid::of(kernel.tokens, kernel.channels, m, n - first_channel, k, kBlockK);
  grid.first_channel = first_channel;
  return grid;
}

int resident_blocks(const Request& request, const Choice& choice) {
  if (request.capped) return 1;
  const int by_memory =
      request.target.shared_bytes / (choice.shared_bytes() + kReservedBytesPerBlock);
  return std::max(1, std::min(choice.shape().resident_warps() / choice.warps(), by_memory));
}

std::string describe(const Launch& launch) {
  const auto& [choice, blocks, tail, microseconds] = launch;
  std::ostringstream text;
  text << "sm80 " << (choice.shape().grouped ? "grouped " : "pipelined ");
  const Format format = choice.shape().format;
  text << describe(format::Operands{format, format::description_of(format).byte_tokens}) << ' ';
  describe(choice, blocks, text);
  text << " workspace=0";
  if (tail.channels > 0) {
    text << ", then the last " << tail.channels << " channels with ";
    describe(tail.choice, tail.blocks, text);
  }
  return text.str();
}

}  // namespace octavo::plan::sm80
