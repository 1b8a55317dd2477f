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

static size_t fi__padded_size(size_t size) { return size + (0 - size) % FI__ENGINE_UNIT; }

/* ---- Reading ---- */

static bool fi__has_bytes_at(fi__job *job, fi__blob file, size_t at, const char *bytes,
                             size_t size) {
    return at <= file.size && size <= file.size - at &&
           memcmp(fi__page_in(job, (const char *)file.bytes + at, size), bytes, size) == 0;
}

static bool fi__is_tensorrt_engine(fi__job *job, fi__blob file) {
    size_t at = 0;
    if (fi__has_bytes_at(job, file, 4, "{", 1)) { /* some exporters put a length and JSON first */
        uint32_t length;
        memcpy(&length, fi__page_in(job, file.bytes, sizeof length), sizeof length);
        at = sizeof length + length;
    }
    return fi__has_bytes_at(job, file, at, "ftrt", 4) || fi__has_bytes_at(job, file, at, "ptrt", 4);
}

bool fi__has_sections(fi__job *job, fi__blob file) {
    if (fi__is_tensorrt_engine(job, file))
        fi__fail(job, FI_ERROR_MODEL,
                 "this is a TensorRT engine, which only TensorRT can read: give the ONNX model");
    return file.size && fi__has_bytes_at(job, file, 0, FI__ENGINE_NAME,
                                         FI__MIN(file.size, strlen(FI__ENGINE_NAME)));
}

/* Every version has the same head and checksum, so that damage is not taken for a newer file. */
static void fi__check_envelope(fi__job *job, fi__blob file) {
    fi__engine_head head;
    if (file.size < sizeof head + sizeof(fi__checksum))
        fi__fail(job, FI_ERROR_MODEL, "the file is truncated: it has only %zu bytes", file.size);
    memcpy(&head, fi__page_in(job, file.bytes, sizeof head), sizeof head);
    if (memcmp(head.magic, FI__ENGINE_MAGIC, sizeof head.magic) != 0)
        fi__fail(job, FI_ERROR_MODEL, "the file is damaged, perhaps by being copied as text");
    if (head.file_size != file.size || file.size % FI__ENGINE_UNIT)
        fi__fail(job, FI_ERROR_MODEL, "the file is %s: it has %zu bytes, and should have %llu",
                 file.size < head.file_size ? "truncated" : "damaged", file.size,
                 (unsigned long long)head.file_size);
    fi__blob summed = {file.bytes, file.size - sizeof(fi__checksum)};
    fi__checksum sum = fi__checksum_of(job, summed);
    if (!fi__has_bytes_at(job, file, summed.size, (const char *)&sum, sizeof sum))
        fi__fail(job, FI_ERROR_MODEL, "the file is damaged: its checksum is wrong");
    if (head.version != FI__ENGINE_VERSION)
        fi__fail(job, FI_ERROR_UNSUPPORTED,
                 "the file has format version %llu, and needs a fastinfer newer than " FI_VERSION,
                 (unsigned long long)head.version);
}

/* `rest` is whole units, so it has room for the padding of whatever fits. */
static fi__blob fi__take_part(fi__job *job, fi__blob *rest, uint64_t size) {
    if (size > rest->size)
        fi__fail(job, FI_ERROR_MODEL, "the file is damaged: a section runs past its end");
    fi__blob part = {rest->bytes, (size_t)size};
    size_t padded = fi__padded_size(part.size);
    rest->bytes = (const char *)rest->bytes + padded;
    rest->size -= padded;
    return part;
}

fi__sections fi__read_sections(fi__job *job, fi__blob file) {
    fi__sections sections = FI__ZERO;
    fi__check_envelope(job, file);
    fi__blob rest = {file.bytes, file.size - sizeof(fi__checksum)};
    fi__take_part(job, &rest, sizeof(fi__engine_head));
    while (rest.size) {
        fi__section_head head;
        fi__blob sizes = fi__take_part(job, &rest, sizeof head);
        memcpy(&head, fi__page_in(job, sizes.bytes, sizes.size), sizeof head);
        fi__blob name = fi__take_part(job, &rest, head.name_size);
        fi__blob data = fi__take_part(job, &rest, head.data_size);
        fi__page_in(job, name.bytes, name.size);
        if (head.kind != FI__MODEL_SECTION && head.kind != FI__WEIGHTS_SECTION)
            fi__page_in(job, data.bytes, data.size);
        fi__section section = {head.kind, head.number, name, data};
        FI__PUSH(job, sections, section);
    }
    return sections;
}

/* ---- Writing ---- */

typedef struct fi__engine_writer {
    fi__job *job;
    fi__draft_file draft;
    fi__checksum sum;
} fi__engine_writer;

static void fi__check_writing(fi__job *job, const char *fault) {
    if (fault) fi__fail(job, FI_ERROR_FILE, "cannot write it: %s", fault);
}

static void fi__write_units(fi__engine_writer *w, fi__blob units) {
    fi__check_writing(w->job, fi__append_to_draft(&w->draft, units));
    w->sum = fi__sum_bytes(w->sum, units.bytes, units.size);
}

static void fi__write_padded(fi__engine_writer *w, const void *bytes, size_t size) {
    char unit[FI__ENGINE_UNIT] = {0};
    fi__blob body = {bytes, size - size % sizeof unit}, tail = {unit, sizeof unit};
    fi__write_units(w, body);
    if (body.size == size) return;
    memcpy(unit, (const char *)bytes + body.size, size - body.size);
    fi__write_units(w, tail);
}

/* Data starts on a unit of the file that it came from, so only its last piece needs padding. */
static void fi__write_in_pieces(fi__engine_writer *w, fi__blob data) {
    fi__job *job = w->job;
    char *buffer = (char *)fi__allocate_block(job, &job->scratch, FI__PIECE_BYTES);
    while (data.size) {
        fi__blob piece = fi__copy_piece(job, &data, buffer);
        fi__write_padded(w, piece.bytes, piece.size);
    }
    fi__release_block(job->options, &job->scratch, buffer);
}

static void fi__write_section(fi__engine_writer *w, const fi__section *s) {
    fi__section_head head = {s->kind, s->number, s->name.size, s->data.size};
    fi__write_padded(w, &head, sizeof head);
    fi__write_padded(w, s->name.bytes, s->name.size);
    if (fi__stays_in_memory(w->job, s->data)) fi__write_padded(w, s->data.bytes, s->data.size);
    else fi__write_in_pieces(w, s->data);
}

static size_t fi__size_of_file(const fi__sections *sections) {
    size_t size = sizeof(fi__engine_head) + sizeof(fi__checksum);
    FI__EACH (fi__section, s, *sections)
        size += sizeof(fi__section_head) + fi__padded_size(s->name.size) +
                fi__padded_size(s->data.size);
    return size;
}

void fi__write_sections(fi__job *job, const char *path, const fi__sections *sections) {
    const char *real_path = fi__real_path(job, path); /* so that a link stays one */
    fi__engine_writer w = FI__ZERO;
    w.job = job;
    w.draft.path = real_path ? real_path : path;
    w.draft.size = fi__size_of_file(sections);
    w.draft.is_durable = true;
    fi__cleanup drafted;
    fi__defer(job, &drafted, fi__discard_draft, &w.draft);
    fi__check_writing(job, fi__create_draft(job, &w.draft));
    fi__engine_head head = {FI__ENGINE_MAGIC, FI__ENGINE_VERSION, w.draft.size};
    fi__write_padded(&w, &head, sizeof head);
    FI__EACH (fi__section, section, *sections) fi__write_section(&w, section);
    fi__checksum sum = w.sum;
    fi__write_padded(&w, &sum, sizeof sum);
    fi__check_writing(job, fi__publish_draft(job, &w.draft));
    fi__undo(job);
}
