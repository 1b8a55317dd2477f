/* Sections to bytes and back. As everywhere in the library, the host is little-endian. */
#include "runtime/engine.h"

/* The rest of the magic is there to be spoilt by a transfer as text. */
#define FI__ENGINE_NAME "\211fastinfer"
#define FI__ENGINE_MAGIC FI__ENGINE_NAME "\r\n\032\n\0"

enum { FI__ENGINE_VERSION = 1, FI__ENGINE_UNIT = 32 /* each part is padded to a multiple */ };

typedef struct fi__engine_head {
    char magic[sizeof FI__ENGINE_MAGIC];
    uint64_t version, file_size;
} fi__engine_head;

typedef struct fi__section_head {
    uint64_t kind, number, name_size, data_size;
} fi__section_head;

/* Fletcher's checksum of the fourth order, which keeps up with reading gigabytes of weights. */
typedef struct fi__checksum {
    uint64_t a, b, c, d;
} fi__checksum;

static size_t fi__padding_after(size_t size) { return (0 - size) % FI__ENGINE_UNIT; }

static fi__checksum fi__sum_units(fi__checksum sum, const char *bytes, size_t size) {
    for (size_t at = 0; at < size; at += sizeof(uint32_t)) {
        uint32_t word;
        memcpy(&word, bytes + at, sizeof word);
        sum.a += word;
        sum.b += sum.a;
        sum.c += sum.b;
        sum.d += sum.c;
    }
    return sum;
}

/* ---- Reading ---- */

static bool fi__has_bytes_at(fi__mapping file, size_t at, const char *bytes, size_t size) {
    return at <= file.size && size <= file.size - at &&
           memcmp((const char *)file.bytes + at, bytes, size) == 0;
}

static bool fi__is_tensorrt_engine(fi__mapping file) {
    size_t at = 0;
    if (fi__has_bytes_at(file, 4, "{", 1)) { /* some exporters put a length and JSON first */
        uint32_t length;
        memcpy(&length, file.bytes, sizeof length);
        at = sizeof length + length;
    }
    return fi__has_bytes_at(file, at, "ftrt", 4) || fi__has_bytes_at(file, at, "ptrt", 4);
}

bool fi__has_sections(fi__job *job, fi__mapping file) {
    if (fi__is_tensorrt_engine(file))
        fi__fail(job, FI_ERROR_MODEL,
                 "this is a TensorRT engine, which only TensorRT can read: give the ONNX model");
    return file.size &&
           fi__has_bytes_at(file, 0, FI__ENGINE_NAME, FI__MIN(file.size, strlen(FI__ENGINE_NAME)));
}

/* Every version has the same head and checksum, so that damage is not taken for a newer file. */
static void fi__check_envelope(fi__job *job, fi__mapping file) {
    fi__engine_head head;
    fi__checksum zero = FI__ZERO;
    if (file.size < sizeof head + sizeof zero)
        fi__fail(job, FI_ERROR_MODEL, "the file is truncated: it has only %zu bytes", file.size);
    memcpy(&head, file.bytes, sizeof head);
    if (memcmp(head.magic, FI__ENGINE_MAGIC, sizeof head.magic) != 0)
        fi__fail(job, FI_ERROR_MODEL, "the file is damaged, perhaps by being copied as text");
    if (head.file_size != file.size || fi__padding_after(file.size))
        fi__fail(job, FI_ERROR_MODEL, "the file is %s: it has %zu bytes, and should have %llu",
                 file.size < head.file_size ? "truncated" : "damaged", file.size,
                 (unsigned long long)head.file_size);
    size_t summed = file.size - sizeof zero;
    fi__checksum sum = fi__sum_units(zero, (const char *)file.bytes, summed);
    if (!fi__has_bytes_at(file, summed, (const char *)&sum, sizeof sum))
        fi__fail(job, FI_ERROR_MODEL, "the file is damaged: its checksum is wrong");
    if (head.version != FI__ENGINE_VERSION)
        fi__fail(job, FI_ERROR_UNSUPPORTED,
                 "the file has format version %llu, and needs a fastinfer newer than " FI_VERSION,
                 (unsigned long long)head.version);
}

/* `rest` is whole units, so it has room for the padding of whatever fits. */
static fi__mapping fi__take_part(fi__job *job, fi__mapping *rest, uint64_t size) {
    if (size > rest->size)
        fi__fail(job, FI_ERROR_MODEL, "the file is damaged: a section runs past its end");
    fi__mapping part = {rest->bytes, (size_t)size};
    size_t padded = part.size + fi__padding_after(part.size);
    rest->bytes = (const char *)rest->bytes + padded;
    rest->size -= padded;
    return part;
}

fi__sections fi__read_sections(fi__job *job, fi__mapping file) {
    fi__sections sections = FI__ZERO;
    fi__check_envelope(job, file);
    fi__mapping rest = {file.bytes, file.size - sizeof(fi__checksum)};
    fi__take_part(job, &rest, sizeof(fi__engine_head));
    while (rest.size) {
        fi__section_head head;
        memcpy(&head, fi__take_part(job, &rest, sizeof head).bytes, sizeof head);
        fi__mapping name = fi__take_part(job, &rest, head.name_size);
        fi__mapping data = fi__take_part(job, &rest, head.data_size);
        fi__section section = {head.kind, head.number, name, data};
        FI__PUSH(job, sections, section);
    }
    return sections;
}

/* ---- Writing ---- */

typedef FI__ARRAY(fi__mapping) fi__pieces;

/* Pieces are whole units. Only the last few bytes of a part are copied, to be padded. */
static void fi__put_part(fi__job *job, fi__pieces *pieces, const void *bytes, size_t size) {
    fi__mapping body = {bytes, size - size % FI__ENGINE_UNIT};
    if (body.size) FI__PUSH(job, *pieces, body);
    if (body.size == size) return;
    char *unit = FI__NEW(job, char, FI__ENGINE_UNIT);
    fi__mapping tail = {memcpy(unit, (const char *)bytes + body.size, size - body.size),
                        FI__ENGINE_UNIT};
    FI__PUSH(job, *pieces, tail);
}

void fi__write_sections(fi__job *job, const char *path, const fi__sections *sections) {
    fi__checksum sum = FI__ZERO;
    fi__engine_head head = {FI__ENGINE_MAGIC, FI__ENGINE_VERSION, sizeof sum};
    fi__pieces pieces = FI__ZERO;
    fi__put_part(job, &pieces, &head, sizeof head);
    FI__EACH (fi__section, s, *sections) {
        fi__section_head sizes = {s->kind, s->number, s->name.size, s->data.size};
        fi__put_part(job, &pieces, FI__COPY(job, &job->scratch, fi__section_head, &sizes, 1),
                     sizeof sizes);
        fi__put_part(job, &pieces, s->name.bytes, s->name.size);
        fi__put_part(job, &pieces, s->data.bytes, s->data.size);
    }
    FI__EACH (fi__mapping, piece, pieces) head.file_size += piece->size;
    FI__EACH (fi__mapping, piece, pieces)
        sum = fi__sum_units(sum, (const char *)piece->bytes, piece->size);
    fi__put_part(job, &pieces, &sum, sizeof sum);

    const char *real_path = fi__real_path(job, path); /* so that a link stays one */
    const char *fault =
        fi__replace_file(job, real_path ? real_path : path, pieces.items, pieces.count, true);
    if (fault) fi__fail(job, FI_ERROR_FILE, "cannot write it: %s", fault);
}
