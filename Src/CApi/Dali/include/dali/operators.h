#ifndef KEEL_DALI_OPERATORS_H
#define KEEL_DALI_OPERATORS_H

#ifdef __cplusplus
extern "C" {
#endif

/// Keel's operators are always there, so this has nothing to do.
__attribute__((visibility("default"))) void daliInitOperators(void);

#ifdef __cplusplus
}
#endif

#endif
