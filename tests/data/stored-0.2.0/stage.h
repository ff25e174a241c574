#ifndef QTOOL_STAGE_H
#define QTOOL_STAGE_H

#include <math.h>
#include <stdint.h>

#define STAGE_MULTIPLIER_SIZE 3
#define STAGE_MULTIPLIER_RANK 1
#define STAGE_MULTIPLIER_DIM0 3
// {"qtool": 1, "dtype": "int32", "shape": [3], "name": "multiplier"}
static const int32_t stage_multiplier[3] = {
 1610612736, 1099511628, 1610612736,
};

// M = multiplier * 2^(-31 - shift)
// a positive shift is to the right; TFLite's and CMSIS-NN's have the opposite sign
#define STAGE_SHIFT_SIZE 3
#define STAGE_SHIFT_RANK 1
#define STAGE_SHIFT_DIM0 3
// {"qtool": 1, "dtype": "int32", "shape": [3], "name": "shift"}
static const int32_t stage_shift[3] = {
 0, 9, -2,
};

#define STAGE_BIAS_SIZE 3
#define STAGE_BIAS_RANK 1
#define STAGE_BIAS_DIM0 3
// {"qtool": 1, "dtype": "int32", "shape": [3], "name": "bias"}
static const int32_t stage_bias[3] = {
 1, -2, 3,
};

#endif
