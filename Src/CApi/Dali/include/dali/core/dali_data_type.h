/// The numbers that DALI gives to types.
#ifndef KEEL_DALI_DATA_TYPE_H
#define KEEL_DALI_DATA_TYPE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef uint8_t daliBool;

typedef enum {
    DALI_NO_TYPE = -1,
    DALI_UINT8 = 0,
    DALI_UINT16 = 1,
    DALI_UINT32 = 2,
    DALI_UINT64 = 3,
    DALI_INT8 = 4,
    DALI_INT16 = 5,
    DALI_INT32 = 6,
    DALI_INT64 = 7,
    DALI_FLOAT16 = 8,
    DALI_FLOAT = 9,
    DALI_FLOAT64 = 10,
    DALI_BOOL = 11,

    // No batch has any of these.
    DALI_STRING = 12,
    DALI_BOOL_VEC = 13,
    DALI_INT_VEC = 14,
    DALI_STRING_VEC = 15,
    DALI_FLOAT_VEC = 16,
    DALI_TF_FEATURE = 17,
    DALI_TF_FEATURE_VEC = 18,
    DALI_TF_FEATURE_DICT = 19,
    DALI_IMAGE_TYPE = 20,
    DALI_DATA_TYPE = 21,
    DALI_INTERP_TYPE = 22,
    DALI_TENSOR_LAYOUT = 23,
    DALI_PYTHON_OBJECT = 24,
    DALI_TENSOR_LAYOUT_VEC = 25,
    DALI_DATA_TYPE_VEC = 26,
    DALI_NUM_BUILTIN_TYPES = 27,
    DALI_CUSTOM_TYPE_START = 1001,
    DALI_DATA_TYPE_FORCE_INT32 = 0x7fffffff,
} daliDataType_t;

static inline bool daliDataTypeIsFloatingPoint(daliDataType_t type) {
    return type >= DALI_FLOAT16 && type <= DALI_FLOAT64;
}

static inline bool daliDataTypeIsSigned(daliDataType_t type) {
    return type >= DALI_INT8 && type <= DALI_FLOAT64;
}

static inline bool daliDataTypeIsUnsigned(daliDataType_t type) {
    return (type >= DALI_UINT8 && type <= DALI_UINT64) || type == DALI_BOOL;
}

static inline bool daliDataTypeIsIntegral(daliDataType_t type) {
    return (type >= DALI_UINT8 && type <= DALI_INT64) || type == DALI_BOOL;
}

/// Null for a type that no batch has.
static inline const char* daliDataTypeName(daliDataType_t type) {
    static const char* const names[] = {"<no_type>", "uint8", "uint16",  "uint32", "uint64", "int8", "int16",
                                        "int32",     "int64", "float16", "float",  "double", "bool"};
    return type >= DALI_NO_TYPE && type <= DALI_BOOL ? names[type + 1] : NULL;
}

#endif
