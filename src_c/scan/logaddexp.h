#pragma once

#include "layout/layout.h"

/* The loop of logaddexp.accumulate, over one dimension of a floating type: OUT[i] is the logsumexp
 * of X[0] and PARAMETER[0..i]. */
void fa_accumulate_logaddexp(const fa_layout *layout);
