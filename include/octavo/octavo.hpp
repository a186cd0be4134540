// The whole public API.
#pragma once

#include "octavo/context.hpp"
#include "octavo/error.hpp"
#include "octavo/four_bit.hpp"
#include "octavo/fused.hpp"
#include "octavo/grouped.hpp"
#include "octavo/indexer.hpp"
#include "octavo/int8.hpp"
#include "octavo/linear.hpp"
#include "octavo/matmul.hpp"
#include "octavo/matrix.hpp"
#include "octavo/moe.hpp"
#include "octavo/quantize.hpp"
#include "octavo/w4a8.hpp"
#include "octavo/weight.hpp"
