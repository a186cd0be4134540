// Printed by tools/fit_cost_model.cpp, from times on an H100 80GB HBM3.
#include "plan/cost_model.hpp"

namespace octavo::plan {

// NOLINTBEGIN(modernize-use-std-numbers)
const Calibration kH100Calibration = {
    .memory_bytes = 3.127e+06F,
    .rereading = 0.3652F,
    .latency = 1.100F,
    .reduction_by_rank = 0.1464F,
    .reduction_by_size = 0.01670F,
    .pairings = {{
        {0.7954F, 1.091e+07F, 0.3667F},
        {1.199F, 9.412e+06F, 0.4330F},
        {2.493e-07F, 6.001e+07F, 0.3686F},
    }},
    .kernels = {{
        {3.736F, 1.367F, 0.6774F, 0.000F},        // persistent tile=256x128 scales=128x128
        {2.003F, 1.080F, 0.5360F, 0.000F},        // persistent tile=192x128 scales=128x128
        {2.966F, 1.571F, 0.4643F, 0.000F},        // persistent tile=128x192 scales=64x128
        {3.180F, 1.077F, 0.4791F, 0.000F},        // persistent tile=128x176 scales=16x128
        {2.761F, 1.420F, 0.4046F, 0.000F},        // persistent tile=128x160 scales=32x128
        {3.029F, 0.4901F, 0.3096F, 0.000F},       // persistent tile=128x128 scales=128x128
        {2.646F, 0.5076F, 0.2789F, 0.000F},       // persistent tile=128x96 scales=32x128
        {2.315F, 0.2894F, 0.2230F, 0.000F},       // persistent tile=128x64 scales=64x128
        {2.322F, 0.4711F, 0.1928F, 0.000F},       // persistent tile=64x128 scales=128x128
        {2.057F, 0.4560F, 0.1749F, 0.000F},       // persistent tile=64x96 scales=32x128
        {1.252F, 0.9669F, 0.1307F, 0.000F},       // persistent tile=64x64 scales=64x128
        {0.7542F, 5.391F, 0.1102F, 0.2169F},      // split_k tile=8x64 scales=64x128
        {0.6586F, 2.618F, 0.1458F, 0.4338F},      // split_k tile=16x64 scales=64x128
        {0.8772F, 0.7887F, 0.1492F, 0.8675F},     // split_k tile=32x64 scales=64x128
        {2.102F, 0.9443F, 0.1699F, 1.301F},       // split_k tile=48x64 scales=64x128
        {2.605F, 1.382F, 0.1647F, 1.735F},        // split_k tile=64x64 scales=64x128
        {2.858F, 2.777F, 0.2450F, 1.735F},        // split_k tile=64x128 scales=128x128
        {3.109F, 3.461e-07F, 0.6674F, 0.000F},    // persistent tile=128x128 scales=1x128
        {3.220F, 3.697e-07F, 0.9843F, 0.000F},    // persistent tile=128x128 scales=1x64
        {3.314F, 1.344e-06F, 1.758F, 0.000F},     // persistent tile=128x128 scales=1x32
        {0.9365F, 4.722e-07F, 0.1679F, 0.4338F},  // split_k tile=16x64 scales=1x128
        {0.6445F, 1.169e-06F, 0.2442F, 0.4338F},  // split_k tile=16x64 scales=1x64
        {0.7714F, 4.266e-06F, 0.4377F, 0.4338F},  // split_k tile=16x64 scales=1x32
        {3.642F, 1.818F, 0.5149F, 0.000F},        // persistent tile=256x128 w4a8
        {2.860F, 1.435F, 0.4316F, 0.000F},        // persistent tile=192x128 w4a8
        {2.359F, 1.339F, 0.3128F, 0.000F},        // persistent tile=128x128 w4a8
        {0.7528F, 1.130F, 0.1966F, 0.9004F},      // split_k tile=8x128 w4a8
        {0.6932F, 2.133F, 0.2248F, 0.7958F},      // split_k tile=16x128 w4a8
        {1.328F, 3.964F, 0.2390F, 0.6828F},       // split_k tile=32x128 w4a8
        {1.028F, 1.551F, 0.2934F, 0.7318F},       // split_k tile=64x128 w4a8
        {2.243F, 2.012F, 0.3344F, 0.2694F},       // split_k tile=128x128 w4a8
    }},
};
// NOLINTEND(modernize-use-std-numbers)

}  // namespace octavo::plan
