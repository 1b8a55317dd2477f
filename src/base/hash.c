#include "base/hash.h"

/* Planning is mostly hashing. Each step is a bijection, and four lanes of them overlap. */
static uint64_t fi__stir(uint64_t lane, const char *bytes) {
    uint64_t word;
    memcpy(&word, bytes, sizeof word);
    lane = (lane ^ word) * 0x9e3779b97f4a7c15u;
    lane = (lane ^ (lane >> 32)) * 0xd6e8feb86659fd93u;
    return lane ^ (lane >> 32);
}

fi__key fi__mix_bytes(fi__key key, const void *bytes, size_t size) {
    const char *at = (const char *)bytes;
    size_t left = size;
    if (left >= 64) {
        uint64_t lanes[] = {1, 2, 3, 4};
        for (; left >= sizeof lanes; left -= sizeof lanes)
            for (int i = 0; i < FI__COUNT(lanes); i++, at += 8) lanes[i] = fi__stir(lanes[i], at);
        for (int i = 0; i < FI__COUNT(lanes); i++) key = fi__mix(key, lanes[i]);
    }
    for (; left >= 8; left -= 8, at += 8) key = fi__stir(key + 1, at);
    uint64_t last = size;
    while (left) last = last << 8 | (unsigned char)at[--left];
    return fi__mix(key + size, last);
}

static fi__entry *fi__table_entry(const fi__table *table, fi__key key) {
    size_t mask = table->capacity - 1, at = (size_t)key & mask;
    while (table->entries[at].item && table->entries[at].key != key) at = (at + 1) & mask;
    return &table->entries[at];
}

void *fi__table_get(const fi__table *table, fi__key key) {
    return table->capacity ? fi__table_entry(table, key)->item : NULL;
}

void fi__table_reserve(fi__job *job, fi__arena *arena, fi__table *table, size_t count) {
    if (2 * count <= table->capacity) return;
    fi__table grown = {NULL, table->count, 16};
    while (grown.capacity < 2 * count) grown.capacity *= 2;
    grown.entries = FI__KEEP(job, arena, fi__entry, grown.capacity);
    for (size_t i = 0; i < table->capacity; i++)
        if (table->entries[i].item)
            *fi__table_entry(&grown, table->entries[i].key) = table->entries[i];
    *table = grown;
}

void fi__table_put(fi__job *job, fi__arena *arena, fi__table *table, fi__key key, void *item) {
    if (2 * table->count >= table->capacity) fi__table_reserve(job, arena, table, table->count + 1);
    fi__entry *entry = fi__table_entry(table, key);
    table->count += !entry->item;
    entry->key = key;
    entry->item = item;
}

/* The entries after it are put in again, since it may have been in their way. */
void fi__table_remove(fi__table *table, fi__key key) {
    if (!fi__table_get(table, key)) return;
    size_t mask = table->capacity - 1, at = (size_t)(fi__table_entry(table, key) - table->entries);
    table->entries[at].item = NULL;
    table->count--;
    while (table->entries[at = (at + 1) & mask].item) {
        fi__entry moved = table->entries[at];
        table->entries[at].item = NULL;
        *fi__table_entry(table, moved.key) = moved;
    }
}

void *fi__touch_item(fi__job *job, fi__arena *arena, fi__table *table, uint64_t index,
                     size_t size) {
    fi__key key = fi__mix(0, index);
    void *item = fi__table_get(table, key);
    if (item) return item;
    item = fi__allocate(job, arena, 1, size);
    fi__table_put(job, arena, table, key, item);
    return item;
}
