#ifndef QTOOL_Q_H
#define QTOOL_Q_H

#include <math.h>
#include <stdint.h>

#define Q_DATA_SIZE 9
#define Q_DATA_RANK 2
#define Q_DATA_DIM0 3
#define Q_DATA_DIM1 3
#define Q_DATA_AXIS 0
// {"qtool": 1, "dtype": "int4", "shape": [3, 3], "axis": 0, "parameters": {"scale": "bfloat16", "offset": "int8"}, "name": "data"}
static const uint8_t q_data[5] = {
 24, 231, 113, 143, 6,
};

#define Q_DATA_SCALE_SIZE 3
#define Q_DATA_SCALE_RANK 1
#define Q_DATA_SCALE_DIM0 3
// {"qtool": 1, "dtype": "bfloat16", "shape": [3], "name": "data.scale"}
static const uint16_t q_data_scale[3] = {
 16128, 16384, 16000,
};

#define Q_DATA_OFFSET_SIZE 3
#define Q_DATA_OFFSET_RANK 1
#define Q_DATA_OFFSET_DIM0 3
// {"qtool": 1, "dtype": "int8", "shape": [3], "name": "data.offset"}
static const int8_t q_data_offset[3] = {
 0, 1, -2,
};

#endif
