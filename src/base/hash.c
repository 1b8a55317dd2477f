#include "base/hash.h"

fi__key fi__mix_bytes(fi__key key, const void *bytes, size_t size) {
    for (size_t at = 0; at < size; at += sizeof(uint64_t)) {
        uint64_t word = 0;
        memcpy(&word, (const char *)bytes + at, FI__MIN(sizeof word, size - at));
        key = fi__mix(key, word);
    }
    return fi__mix(key, size);
}

static fi__entry *fi__table_entry(const fi__table *table, fi__key key) {
    size_t mask = table->capacity - 1, at = (size_t)key & mask;
    while (table->entries[at].item && table->entries[at].key != key) at = (at + 1) & mask;
    return &table->entries[at];
}

void *fi__table_get(const fi__table *table, fi__key key) {
    return table->capacity ? fi__table_entry(table, key)->item : NULL;
}

void fi__table_put(fi__job *job, fi__arena *arena, fi__table *table, fi__key key, void *item) {
    if (2 * table->count >= table->capacity) {
        fi__table grown = *table;
        grown.capacity = FI__MAX(16, 2 * table->capacity);
        grown.entries = FI__KEEP(job, arena, fi__entry, grown.capacity);
        for (size_t i = 0; i < table->capacity; i++)
            if (table->entries[i].item)
                *fi__table_entry(&grown, table->entries[i].key) = table->entries[i];
        *table = grown;
    }
    fi__entry *entry = fi__table_entry(table, key);
    table->count += !entry->item;
    entry->key = key;
    entry->item = item;
}
