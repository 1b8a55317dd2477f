/* Under dependent launch a kernel asks for its weight while the one before it runs. Without, short
   layers would each wait for device memory, so one that can brings the next one's into L2. */
#include "tactics/tactics.h"

/* The largest that it reads, or NULL. */
static fi__buffer *fi__largest_weight(const fi__launch *launch) {
    const int64_t least = 16 << 10; /* more than a bias */
    fi__buffer *largest = NULL;
    FI__EACH (fi__reference, reference, launch->references) {
        fi__buffer *buffer = reference->buffer;
        if (!fi__is_filled_once(buffer)) continue;
        if (reference->is_written) return NULL; /* it runs once, before the others */
        if (fi__least(buffer->bytes) > (largest ? fi__least(largest->bytes) : least))
            largest = buffer;
    }
    return largest;
}

/* As far as it stays there, beside what the launch itself moves. */
static bool fi__stays_in_cache(const fi__card *card, const fi__launch *launch, int64_t bytes) {
    FI__EACH (fi__reference, reference, launch->references)
        if (reference->buffer->storage == FI__IN_ARENA || fi__is_filled_once(reference->buffer))
            bytes += fi__guess(reference->buffer->bytes);
    return (double)bytes <= card->cache_bytes / 2;
}

void fi__prefetch_weights(fi__lowering *l) {
    fi__buffer *next = NULL;
    if (l->card->features & FI__HAS_PDL) return;
    for (int i = l->launches.count - 1; i >= 0; i--) {
        fi__launch *launch = &l->launches.items[i];
        fi__buffer *own = fi__largest_weight(launch);
        int64_t bytes = next ? fi__least(next->bytes) : 0;
        if (launch->next_weight_at && next && fi__stays_in_cache(l->card, launch, bytes)) {
            fi__reference address = {launch->next_weight_at, false, next, 0, fi__fixed(0)};
            FI__PUSH(l->job, launch->references, address);
            memcpy(launch->arguments + address.at + sizeof(fi__address), &bytes, sizeof bytes);
            next = NULL;
        }
        if (own) next = own;
    }
}
