#pragma once

#include <keel.h>
#include <stdio.h>
#include <stdlib.h>

static inline void check(KeelStatus status) {
    if (status == KEEL_OK) return;
    fprintf(stderr, "%s\n", keelLastError());
    exit(EXIT_FAILURE);
}
