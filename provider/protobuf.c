/* Writes Protocol Buffers. */
#include "provider.h"

enum { VARINT = 0, LENGTH_DELIMITED = 2, FIXED_32 = 5 };
/* A length is written once it is known, padded to this many bytes. */
enum { LENGTH_BYTES = 6 };

static void append(job *j, message *m, const void *bytes, size_t size) {
    if (!size) return;
    if (size > m->capacity - m->size) {
        size_t capacity = m->size + m->size / 2 + size + 256;
        char *larger = (char *)realloc(m->bytes, capacity);
        if (!larger) fail(j, ORT_FAIL, "out of memory");
        m->bytes = larger;
        m->capacity = capacity;
    }
    memcpy(m->bytes + m->size, bytes, size);
    m->size += size;
}

static void append_varint(job *j, message *m, uint64_t number) {
    unsigned char bytes[10];
    size_t size = 0;
    for (; number > 0x7f; number >>= 7) bytes[size++] = (unsigned char)(number | 0x80);
    bytes[size++] = (unsigned char)number;
    append(j, m, bytes, size);
}

static void append_tag(job *j, message *m, int field, int wire_type) {
    append_varint(j, m, (uint64_t)field << 3 | (uint64_t)wire_type);
}

void put_number(job *j, message *m, int field, int64_t number) {
    append_tag(j, m, field, VARINT);
    append_varint(j, m, (uint64_t)number);
}

void put_float(job *j, message *m, int field, const void *number) {
    append_tag(j, m, field, FIXED_32);
    append(j, m, number, sizeof(float));
}

void put_bytes(job *j, message *m, int field, const void *bytes, size_t size) {
    append_tag(j, m, field, LENGTH_DELIMITED);
    append_varint(j, m, size);
    append(j, m, bytes, size);
}

void put_text(job *j, message *m, int field, const char *text) {
    put_bytes(j, m, field, text, strlen(text));
}

size_t open_field(job *j, message *m, int field) {
    const char room[LENGTH_BYTES] = {0};
    append_tag(j, m, field, LENGTH_DELIMITED);
    append(j, m, room, sizeof room);
    return m->size;
}

void close_field(message *m, size_t opened) {
    uint64_t size = m->size - opened;
    for (size_t at = opened - LENGTH_BYTES; at < opened; at++, size >>= 7)
        m->bytes[at] = (char)((size & 0x7f) | (at + 1 < opened ? 0x80 : 0));
}
