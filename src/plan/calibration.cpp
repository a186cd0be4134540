// Printed by tools/fit_cost_model.cpp, from times on an H100 80GB HBM3.
#include "plan/cost_model.hpp"

namespace octavo::plan {

// NOLINTBEGIN(modernize-use-std-numbers)
const Calibration kH100Calibration = {
    .memory_bytes = 3.118e+06F,
    .rereading = 0.2362F,
    .latency = 1.498F,
    .reduction_by_rank = 0.1301F,
    .reduction_by_size = 0.02171F,
    .pairings = {{
        {0.6194F, 1.121e+07F, 0.2963F},
        {1.067F, 9.520e+06F, 0.4077F},
        {2.912e-07F, 1.325e+07F, 0.4367F},
    }},
    .kernels = {{
        {5.083F, 0.9334F, 0.6220F, 0.000F},       // persistent tile=256x128 scales=128x128
        {1.966F, 0.8709F, 0.4665F, 0.000F},       // persistent tile=192x128 scales=128x128
        {2.663F, 0.8939F, 0.4890F, 0.000F},       // persistent tile=128x192 scales=64x128
        {2.672F, 1.038F, 0.4788F, 0.000F},        // persistent tile=128x176 scales=16x128
        {2.369F, 1.189F, 0.3934F, 0.000F},        // persistent tile=128x160 scales=32x128
        {2.889F, 0.6372F, 0.3129F, 0.000F},       // persistent tile=128x128 scales=128x128
        {2.658F, 0.5819F, 0.2816F, 0.000F},       // persistent tile=128x96 scales=32x128
        {2.808F, 0.6068F, 0.2033F, 0.000F},       // persistent tile=128x64 scales=64x128
        {2.616F, 0.3202F, 0.1902F, 0.000F},       // persistent tile=64x128 scales=128x128
        {2.312F, 0.9952F, 0.1765F, 0.000F},       // persistent tile=64x96 scales=32x128
        {1.683F, 0.9340F, 0.1319F, 0.000F},       // persistent tile=64x64 scales=64x128
        {0.8799F, 1.733F, 0.1135F, 1.202F},       // split_k tile=8x64 scales=64x128
        {0.3511F, 0.2444F, 0.1662F, 0.9162F},     // split_k tile=16x64 scales=64x128
        {1.208F, 0.1559F, 0.1717F, 0.7340F},      // split_k tile=32x64 scales=64x128
        {1.575F, 1.199F, 0.2021F, 0.8877F},       // split_k tile=48x64 scales=64x128
        {1.826F, 2.059F, 0.2257F, 0.7676F},       // split_k tile=64x64 scales=64x128
        {2.671F, 2.039F, 0.2866F, 4.101F},        // split_k tile=64x128 scales=128x128
        {2.403F, 0.7608F, 0.6433F, 0.000F},       // persistent tile=128x128 scales=1x128
        {2.338F, 2.582e-07F, 1.015F, 0.000F},     // persistent tile=128x128 scales=1x64
        {2.804F, 5.471e-07F, 1.800F, 0.000F},     // persistent tile=128x128 scales=1x32
        {1.778F, 2.337e-07F, 0.1343F, 0.8119F},   // split_k tile=16x64 scales=1x128
        {1.206F, 1.959e-06F, 0.2400F, 0.4442F},   // split_k tile=16x64 scales=1x64
        {0.6766F, 2.732e-06F, 0.3591F, 0.5390F},  // split_k tile=16x64 scales=1x32
        {3.620F, 1.996F, 0.5198F, 0.000F},        // persistent tile=256x128 w4a8
        {3.172F, 1.284F, 0.4216F, 0.000F},        // persistent tile=192x128 w4a8
        {2.269F, 1.607F, 0.2982F, 0.000F},        // persistent tile=128x128 w4a8
        {0.9670F, 0.6268F, 0.1837F, 1.080F},      // split_k tile=8x128 w4a8
        {1.030F, 1.261F, 0.2137F, 0.9376F},       // split_k tile=16x128 w4a8
        {1.348F, 1.978F, 0.2609F, 0.4681F},       // split_k tile=32x128 w4a8
        {0.5510F, 1.477F, 0.3091F, 0.7117F},      // split_k tile=64x128 w4a8
        {1.809F, 1.633F, 0.3335F, 0.4337F},       // split_k tile=128x128 w4a8
    }},
};
// NOLINTEND(modernize-use-std-numbers)

}  // namespace octavo::plan
