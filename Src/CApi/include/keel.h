/// Keel's C API: data pipelines, language models, chat and encoders. It is C11, and valid C++. Link with -lkeel_c.
///
/// These rules hold throughout:
/// - A function that can fail returns a status, and keelLastError() gives the cause. None throws, prints or exits.
/// - A pointer may be null only where a comment says so, or if it is an array whose count is zero.
/// - A struct starts with its size, so that later releases can add to it: declare it with KEEL_INIT. Zero is the
///   default of every other field, and null options are all defaults.
/// - Arguments are copied, unless a comment says otherwise. Text is UTF-8, and ends with a zero if it has no size.
/// - An array or a text that comes back through a pointer to a pointer is the caller's, to pass to keelFree(). A text
///   ends with a zero that its size leaves out. After a failure such a result is null, as is a new handle.
/// - One thread at a time may use a handle, unless a comment says otherwise. A call that overlaps another on a model
///   or a pipeline is KEEL_INVALID_STATE. Destroying a null handle does nothing.
#ifndef KEEL_H
#define KEEL_H

#include "keel_c/common.h"
#include "keel_c/encoders.h"
#include "keel_c/fine_tuning.h"
#include "keel_c/models.h"
#include "keel_c/networks.h"
#include "keel_c/pipelines.h"
#include "keel_c/services.h"
#include "keel_c/tokenizers.h"
#include "keel_c/training.h"

#endif
