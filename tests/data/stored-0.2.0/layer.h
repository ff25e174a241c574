#ifndef QTOOL_LAYER_H
#define QTOOL_LAYER_H

#include <math.h>
#include <stdint.h>

#define LAYER_006_FULLY_CONNECTED_SIZE 10
#define LAYER_006_FULLY_CONNECTED_RANK 2
#define LAYER_006_FULLY_CONNECTED_DIM0 1
#define LAYER_006_FULLY_CONNECTED_DIM1 10
// {"qtool": 1, "dtype": "int8", "shape": [1, 10], "parameters": {"scale": "float32", "offset": "int8"}, "name": "006_fully_connected"}
static const int8_t layer_006_fully_connected[10] = {
 -92, -46, -20, -20, -61, 51, 1, -3, 23, -37,
};

// {"qtool": 1, "dtype": "float32", "shape": [], "name": "006_fully_connected.scale"}
static const float layer_006_fully_connected_scale = 0.27738878f;

// {"qtool": 1, "dtype": "int8", "shape": [], "name": "006_fully_connected.offset"}
static const int8_t layer_006_fully_connected_offset = -27;

#define LAYER_006_FULLY_CONNECTED_ACCUMULATORS_SIZE 10
#define LAYER_006_FULLY_CONNECTED_ACCUMULATORS_RANK 2
#define LAYER_006_FULLY_CONNECTED_ACCUMULATORS_DIM0 1
#define LAYER_006_FULLY_CONNECTED_ACCUMULATORS_DIM1 10
// {"qtool": 1, "dtype": "int32", "shape": [1, 10], "name": "006_fully_connected.accumulators"}
static const int32_t layer_006_fully_connected_accumulators[10] = {
 -30969, -11994, -5582, -8629, -31465, 36206,
 13609, 4846, 24227, -10985,
};

#define LAYER_006_FULLY_CONNECTED_WEIGHTS_SIZE 320
#define LAYER_006_FULLY_CONNECTED_WEIGHTS_RANK 2
#define LAYER_006_FULLY_CONNECTED_WEIGHTS_DIM0 10
#define LAYER_006_FULLY_CONNECTED_WEIGHTS_DIM1 32
// {"qtool": 1, "dtype": "int8", "shape": [10, 32], "parameters": {"scale": "float32", "offset": "int8"}, "name": "006_fully_connected.weights"}
static const int8_t layer_006_fully_connected_weights[320] = {
 -99, 54, -121, -10, 62, 2, 48, 74, -70, -104, -113, 20, -60, -77, 60, 79,
 116, -3, 6, 125, 1, -81, -62, 118, -116, 77, 38, -5, 85, 80, -15, 26,
 67, 40, -4, 105, 98, -111, 12, 85, -106, -30, 2, -44, 50, 126, -35, 72,
 -98, -4, -126, -20, -124, 96, 120, -105, 81, 53, -51, 74, 118, 76, 49, -45,
 27, 76, 55, -70, -22, -35, 50, -21, -21, 11, 20, -99, 108, -24, -83, -127,
 -17, 62, -52, 90, -77, -92, -28, 52, -51, 82, -122, 123, -115, 88, -127, -19,
 -49, 122, 39, 121, -22, 1, 1, 65, 2, 106, -79, -6, -65, 93, -92, 51,
 105, -53, -56, 68, 23, 18, 98, -104, -58, -28, 106, -109, -12, -6, -124, -18,
 38, -19, -50, 22, 123, -96, -55, 111, -52, 47, -38, 83, 22, 101, 35, 21,
 -3, -117, -97, 54, 36, 18, -98, 83, 76, 8, -63, 80, 6, 127, -56, -38,
 77, -84, -45, -28, 58, 65, 74, -15, 29, 23, 69, -95, -46, 58, -76, -56,
 122, -79, 127, 93, -88, 16, -45, -4, 28, 102, 110, -106, -82, 50, -75, -44,
 22, -83, 126, 45, -70, -35, 38, -43, 31, 113, -34, -77, -55, 3, 14, -121,
 37, -86, 33, 98, -78, 74, -119, 14, 43, -71, 72, 15, -21, -124, -93, 54,
 -24, 55, 118, 37, 62, 28, -51, -109, 29, -65, -97, 19, 28, -27, 33, 125,
 66, 108, -110, -89, -36, 23, 50, 50, 104, -93, -84, -48, -85, 55, -22, 102,
 -55, -40, -51, -67, 87, 82, -52, 22, 97, -6, 103, -62, -70, -109, 34, -123,
 -82, 20, -15, -79, 3, 121, 123, -100, 65, -12, -9, -27, 86, -68, 22, 63,
 -22, 37, -97, 58, -50, -106, -52, -38, 37, 5, 85, -19, 99, -117, -45, -78,
 -30, 113, -93, -86, -23, 90, -125, 82, 71, -28, -117, -8, 51, 83, -87, 46,
};

// {"qtool": 1, "dtype": "float32", "shape": [], "name": "006_fully_connected.weights.scale"}
static const float layer_006_fully_connected_weights_scale = 0.005189045f;

// {"qtool": 1, "dtype": "int8", "shape": [], "name": "006_fully_connected.weights.offset"}
static const int8_t layer_006_fully_connected_weights_offset = 0;

#define LAYER_006_FULLY_CONNECTED_BIAS_SIZE 10
#define LAYER_006_FULLY_CONNECTED_BIAS_RANK 1
#define LAYER_006_FULLY_CONNECTED_BIAS_DIM0 10
// {"qtool": 1, "dtype": "int32", "shape": [10], "name": "006_fully_connected.bias"}
static const int32_t layer_006_fully_connected_bias[10] = {
 0, 2888, 8826, 12068, 15338, 1398,
 0, 6868, 0, 6399,
};

#define LAYER_006_FULLY_CONNECTED_MULTIPLIER_SIZE 10
#define LAYER_006_FULLY_CONNECTED_MULTIPLIER_RANK 1
#define LAYER_006_FULLY_CONNECTED_MULTIPLIER_DIM0 10
// {"qtool": 1, "dtype": "int32", "shape": [10], "name": "006_fully_connected.multiplier"}
static const int32_t layer_006_fully_connected_multiplier[10] = {
 1144990356, 1144990356, 1144990356, 1144990356, 1144990356, 1144990356,
 1144990356, 1144990356, 1144990356, 1144990356,
};

// M = multiplier * 2^(-31 - shift): a positive shift is to the right, and TFLite's and CMSIS-NN's have the opposite sign
#define LAYER_006_FULLY_CONNECTED_SHIFT_SIZE 10
#define LAYER_006_FULLY_CONNECTED_SHIFT_RANK 1
#define LAYER_006_FULLY_CONNECTED_SHIFT_DIM0 10
// {"qtool": 1, "dtype": "int32", "shape": [10], "name": "006_fully_connected.shift"}
static const int32_t layer_006_fully_connected_shift[10] = {
 8, 8, 8, 8, 8, 8,
 8, 8, 8, 8,
};

#endif
