// Printed by tools/fit_cost_model.cpp, from times on an H100 80GB HBM3.
#include "plan/cost_model.hpp"

namespace octavo::plan {

const Calibration kH100Calibration = {
    .memory_bytes = 4.116e+06F,
    .l2_bytes = 8.806e+06F,
    .sm_bytes = 1.094e+05F,
    .latency = 0.03729F,
    .throttle = 0.1164F,
    .traffic_power = 0.4362F,
    .sharing = 0.1212F,
    .pairing = 0.1911F,
    .token_multicast = 1.204F,
    .weight_multicast = 0.6225F,
    .reduction = 5.206e-07F,
    .reduction_by_rank = 0.2062F,
    .reduction_by_size = 0.01047F,
    .kernels = {{
        {4.794F, 1.076F, 0.6856F},       // persistent tile=256x128 scales=128x128
        {2.885F, 0.1287F, 0.5459F},      // persistent tile=192x128 scales=128x128
        {3.518F, 1.379F, 0.4756F},       // persistent tile=128x192 scales=64x128
        {3.919F, 0.9576F, 0.4731F},      // persistent tile=128x176 scales=16x128
        {3.162F, 1.400F, 0.4104F},       // persistent tile=128x160 scales=32x128
        {3.445F, 0.2667F, 0.3075F},      // persistent tile=128x128 scales=128x128
        {2.911F, 0.06856F, 0.2890F},     // persistent tile=128x96 scales=32x128
        {2.550F, 2.672e-07F, 0.2202F},   // persistent tile=128x64 scales=64x128
        {2.107F, 1.098e-05F, 0.2191F},   // persistent tile=64x128 scales=128x128
        {2.767F, 0.2728F, 0.1914F},      // persistent tile=64x96 scales=32x128
        {1.935F, 4.426e-06F, 0.1508F},   // persistent tile=64x64 scales=64x128
        {1.753F, 4.892F, 0.1432F},       // split_k tile=8x64 scales=64x128
        {1.995F, 2.956F, 0.1315F},       // split_k tile=16x64 scales=64x128
        {2.380F, 3.372F, 0.1147F},       // split_k tile=32x64 scales=64x128
        {2.249F, 4.728F, 0.1159F},       // split_k tile=48x64 scales=64x128
        {3.301F, 4.323F, 0.1263F},       // split_k tile=64x64 scales=64x128
        {5.460F, 2.618F, 0.2320F},       // split_k tile=64x128 scales=128x128
        {3.738F, 1.507e-05F, 0.6660F},   // persistent tile=128x128 scales=1x128
        {3.775F, 7.778e-06F, 1.016F},    // persistent tile=128x128 scales=1x64
        {3.318F, 2.218e-06F, 1.883F},    // persistent tile=128x128 scales=1x32
        {1.511F, 0.0005222F, 0.1351F},   // split_k tile=16x64 scales=1x128
        {2.669F, 0.0006216F, 0.1804F},   // split_k tile=16x64 scales=1x64
        {0.6882F, 9.647e-06F, 0.6103F},  // split_k tile=16x64 scales=1x32
    }},
};

}  // namespace octavo::plan
