// Printed by tools/fit_cost_model.cpp, from times on an H100 80GB HBM3.
#include "plan/cost_model.hpp"

namespace octavo::plan {

const Calibration kH100Calibration = {
    .memory_bytes = 3.129e+06F,
    .latency = 1.257F,
    .crowding = 0.02614F,
    .reduction_by_rank = 0.1645F,
    .reduction_by_size = 0.01910F,
    .pairings = {{
        {0.6066F, 1.026e+07F, 0.3643F},
        {1.046F, 9.188e+06F, 0.4286F},
        {2.700e-07F, 1.623e+07F, 0.4034F},
    }},
    .kernels = {{
        {4.040F, 1.462F, 0.6730F},       // persistent tile=256x128 scales=128x128
        {1.873F, 0.6871F, 0.5458F},      // persistent tile=192x128 scales=128x128
        {2.978F, 1.670F, 0.4628F},       // persistent tile=128x192 scales=64x128
        {3.307F, 1.174F, 0.4787F},       // persistent tile=128x176 scales=16x128
        {2.711F, 1.512F, 0.4078F},       // persistent tile=128x160 scales=32x128
        {3.273F, 0.6255F, 0.3012F},      // persistent tile=128x128 scales=128x128
        {2.428F, 0.3258F, 0.2994F},      // persistent tile=128x96 scales=32x128
        {2.446F, 0.2533F, 0.2223F},      // persistent tile=128x64 scales=64x128
        {2.333F, 0.3780F, 0.1946F},      // persistent tile=64x128 scales=128x128
        {2.148F, 0.4956F, 0.1770F},      // persistent tile=64x96 scales=32x128
        {1.453F, 0.9047F, 0.1244F},      // persistent tile=64x64 scales=64x128
        {0.8661F, 5.616F, 0.1155F},      // split_k tile=8x64 scales=64x128
        {0.9272F, 2.445F, 0.1488F},      // split_k tile=16x64 scales=64x128
        {1.183F, 1.015F, 0.1423F},       // split_k tile=32x64 scales=64x128
        {2.420F, 1.258F, 0.1513F},       // split_k tile=48x64 scales=64x128
        {2.348F, 1.448F, 0.1719F},       // split_k tile=64x64 scales=64x128
        {2.797F, 2.236F, 0.2822F},       // split_k tile=64x128 scales=128x128
        {3.243F, 2.549e-07F, 0.6663F},   // persistent tile=128x128 scales=1x128
        {3.442F, 4.149e-07F, 0.9802F},   // persistent tile=128x128 scales=1x64
        {3.438F, 1.499e-06F, 1.755F},    // persistent tile=128x128 scales=1x32
        {1.094F, 4.384e-07F, 0.1623F},   // split_k tile=16x64 scales=1x128
        {0.9332F, 1.564e-06F, 0.2351F},  // split_k tile=16x64 scales=1x64
        {0.8869F, 1.151e-05F, 0.4320F},  // split_k tile=16x64 scales=1x32
    }},
};

}  // namespace octavo::plan
