#include "plan/tuning.h"

#include "base/text.h"

#include <stdlib.h>

bool fi__take_line(fi__job *job, fi__planner *planner, const char **text, char *words[2]) {
    const char *end = *text ? strchr(*text, '\n') : NULL;
    if (!end) return false;
    words[0] = FI__COPY(job, planner->arena, char, *text, end + 1 - *text);
    words[0][end - *text] = 0;
    words[1] = words[0] + strcspn(words[0], " ");
    if (*words[1]) *words[1]++ = 0;
    *text = end + 1;
    return true;
}

/* A line of a result has a tactic and its nanoseconds, or this word and a version. */
#define FI__BLAS_WORD "cuBLASLt"

const fi__tuning_result *fi__find_result(fi__job *job, fi__planner *planner, fi__key bucket) {
    fi__tuning_result *result = (fi__tuning_result *)fi__table_get(&planner->results, bucket);
    if (result) return result;
    const char *text = fi__held_record(&planner->jit.records, FI__TUNING_RECORD, bucket);
    if (!text) text = fi__cache_read(job, &planner->jit.records, FI__TUNING_RECORD, bucket, 0);
    fi__tuning_result read = FI__ZERO;
    for (char *words[2]; fi__take_line(job, planner, &text, words);) {
        long long number = strtoll(words[1], NULL, 10);
        fi__tactic_time time = {words[0], 1e-3 * (double)number};
        if (fi__equal_strings(words[0], FI__BLAS_WORD)) read.blas_version = (int)number;
        else FI__PUSH_IN(job, planner->arena, read.times, time);
    }
    if (!read.times.count) return NULL;
    result = FI__COPY(job, planner->arena, fi__tuning_result, &read, 1);
    fi__table_put(job, planner->arena, &planner->results, bucket, result);
    return result;
}

void fi__store_result(fi__job *job, fi__planner *planner, fi__key bucket,
                      const fi__tuning_result *result) {
    fi__text text = FI__ZERO;
    fi__tuning_result *kept = FI__COPY(job, planner->arena, fi__tuning_result, result, 1);
    FI__KEEP_ITEMS(job, planner->arena, fi__tactic_time, kept->times);
    fi__table_put(job, planner->arena, &planner->results, bucket, kept);
    FI__EACH (fi__tactic_time, time, result->times)
        fi__append(job, &text, "%s %.0f\n", time->tactic, 1000 * time->microseconds);
    if (result->blas_version) fi__append(job, &text, FI__BLAS_WORD " %d\n", result->blas_version);
    fi__record record = {FI__TUNING_RECORD, bucket, text.items, (size_t)text.count};
    fi__cache_write(job, &planner->jit.records, record, 0);
}
