// How long an sm90 launch should take on an H100.
#pragma once

#include "plan/matmul_plan.hpp"
#include "plan/problem.hpp"

namespace octavo::plan {

float predict_microseconds(const MatmulProblem& problem, const MatmulPlan& plan, int sms);

}  // namespace octavo::plan
