// Printed by tools/fit_cost_model.cpp, from times on an H100 80GB HBM3.
#include "plan/cost_model.hpp"

namespace octavo::plan {

// NOLINTBEGIN(modernize-use-std-numbers)
const Calibration kH100Calibration = {
    .memory_bytes = 3.131e+06F,
    .rereading = 0.3726F,
    .latency = 0.4922F,
    .summing_by_rank = 0.05659F,
    .pairings = {{
        {0.7682F, 1.464e+07F, 0.4133F},
        {1.421F, 8.730e+06F, 0.3104F},
        {6.274e-07F, 6.982e+07F, 0.3881F},
    }},
    .kernels = {{
        {5.344F, 1.092F, 0.6311F, 0.000F, 0.000F},     // persistent tile=256x128 scales=128x128
        {1.703F, 1.072F, 0.4599F, 0.000F, 0.000F},     // persistent tile=192x128 scales=128x128
        {2.029F, 0.9980F, 0.4827F, 0.000F, 0.000F},    // persistent tile=128x192 scales=64x128
        {2.137F, 1.190F, 0.4773F, 0.000F, 0.000F},     // persistent tile=128x176 scales=16x128
        {2.021F, 1.244F, 0.3940F, 0.000F, 0.000F},     // persistent tile=128x160 scales=32x128
        {2.719F, 0.7561F, 0.3111F, 0.000F, 0.000F},    // persistent tile=128x128 scales=128x128
        {2.013F, 0.3933F, 0.2017F, 0.000F, 0.000F},    // persistent tile=64x128 scales=128x128
        {2.305F, 0.6508F, 0.1748F, 0.000F, 0.000F},    // persistent tile=64x96 scales=32x128
        {1.391F, 0.6697F, 0.1299F, 0.000F, 0.000F},    // persistent tile=64x64 scales=64x128
        {0.1836F, 2.724F, 0.1226F, 0.7508F, 0.4178F},  // split_k tile=8x64 scales=64x128
        {0.5494F, 1.620F, 0.1461F, 0.5354F, 0.5772F},  // split_k tile=16x64 scales=64x128
        {1.289F, 0.3425F, 0.1474F, 0.7670F, 0.5030F},  // split_k tile=32x64 scales=64x128
        {1.626F, 1.386F, 0.1738F, 0.7343F, 0.6689F},   // split_k tile=48x64 scales=64x128
        {1.420F, 9.672F, 0.1947F, 0.1870F, 0.8409F},   // split_k tile=64x64 scales=64x128 unswapped
        {1.283F, 0.9186F, 0.1725F, 1.861F, 1.866F},  // split_k tile=64x128 scales=128x128 unswapped
        {2.150F, 545.9F, 0.2078F, 1.002F, 0.7347F},  // split_k tile=128x64 scales=64x128 unswapped
        {1.640F, 1.199F, 0.2901F, 0.2417F, 1.728F},  // split_k tile=128x96 scales=32x128 unswapped
        {0.6723F, 4.361F, 0.4829F, 9.082F, 2.923F},  // split_k tile=128x192 scales=64x128 unswapped
        {5.819F, 0.1962F, 0.4027F, 1.696F,
         0.4484F},  // split_k tile=192x128 scales=128x128 unswapped
        {2.057F, 0.6554F, 0.6169F, 0.000F, 0.000F},        // persistent tile=128x128 scales=1x128
        {1.950F, 4.955e-07F, 0.9358F, 0.000F, 0.000F},     // persistent tile=128x128 scales=1x64
        {2.299F, 4.145e-07F, 1.631F, 0.000F, 0.000F},      // persistent tile=128x128 scales=1x32
        {1.322F, 8.460e-08F, 0.1396F, 0.7262F, 0.4219F},   // split_k tile=16x64 scales=1x128
        {0.8844F, 4.322e-07F, 0.2579F, 0.3537F, 0.4130F},  // split_k tile=16x64 scales=1x64
        {0.7808F, 4.685e-06F, 0.3659F, 0.4580F, 0.4451F},  // split_k tile=16x64 scales=1x32
        {3.500F, 1.885F, 0.5306F, 0.000F, 0.000F},         // persistent tile=256x128 w4a8
        {2.409F, 1.447F, 0.4400F, 0.000F, 0.000F},         // persistent tile=192x128 w4a8
        {3.050F, 1.204F, 0.3007F, 0.000F, 0.000F},         // persistent tile=128x128 w4a8
        {0.4469F, 8.966e-09F, 0.1938F, 0.8165F, 0.5497F},  // split_k tile=8x128 w4a8
        {0.3661F, 0.2460F, 0.2315F, 0.7048F, 0.8089F},     // split_k tile=16x128 w4a8
        {1.129F, 1.507F, 0.2388F, 0.4477F, 0.8808F},       // split_k tile=32x128 w4a8
        {1.419F, 1.622F, 0.2541F, 0.7297F, 0.7067F},       // split_k tile=48x128 w4a8
        {1.907F, 1.355F, 0.2539F, 0.9328F, 0.5549F},       // split_k tile=64x128 w4a8
        {2.999F, 2.357F, 0.2622F, 0.2247F, 0.1506F},       // split_k tile=80x128 w4a8
        {3.402F, 2.512F, 0.2695F, 5.965F, 0.4955F},        // split_k tile=96x128 w4a8
        {4.191F, 2.867F, 0.3002F, 1.216F, 0.6322F},        // split_k tile=128x128 w4a8
        {4.123F, 3.708F, 0.3547F, 0.5712F, 1.082F},        // split_k tile=160x128 w4a8
        {5.387F, 3.953F, 0.3966F, 5.089F, 0.6963F},        // split_k tile=192x128 w4a8
    }},
};
// NOLINTEND(modernize-use-std-numbers)

}  // namespace octavo::plan
