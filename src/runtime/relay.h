/* What the host keeps from one segment of a run to the next, on either device. */
#ifndef FI__RELAY_H
#define FI__RELAY_H

#include "runtime/runtime.h"

/* The device's part. */
typedef struct fi__slot_access {
    void (*fetch)(fi__job *job, void *data, int slot, size_t bytes, void *to); /* it waits */
    void (*deposit)(fi__job *job, void *data, const fi__deposit *deposit, size_t offset);
    void *data;
} fi__slot_access;

/* All zeros is ready to start. It may serve run after run, and then soon allocates no more. */
typedef struct fi__relay {
    fi__arena *arena;
    const fi__request *request;
    fi__slot_access access;
    fi__table slots;
    uint64_t run_number;
    fi__answers answers; /* to the latest continuation */
} fi__relay;

FI__LIB void fi__start_relay(fi__relay *relay, fi__arena *arena, const fi__request *request,
                             fi__slot_access access);
/* Does what follows a segment that has been started, and returns the key of the next. */
FI__LIB fi__key fi__follow_continuation(fi__job *job, fi__relay *relay,
                                        const fi__continuation *continuation);

#endif
