/* Changes a model field by field. Changed bytes would hardly ever get past the decoder. */
#include "fuzz.h"
#include "onnx_mini.h"
#include "protobuf.h"

#include <math.h>
#include <string.h>

enum { LARGEST_MENDED_TENSOR = 4096, ROOM_TO_GROW = 16 };

#define ROLE(r) (1 << (r))
#define ANY_ROLE (~0u)

static uint64_t random_state;

static uint32_t below(int limit) { return draw(&random_state, (uint32_t)limit); }

/* ---- Choosing ---- */

typedef struct choice {
    unsigned roles;
    int seen;
    field **link;
} choice;

static void consider(field *message, choice *c) {
    for (field **link = &message->first; *link; link = &(*link)->next) {
        if (c->roles & ROLE((*link)->role) && below(++c->seen) == 0) c->link = link;
        consider(*link, c);
    }
}

/* The link to a field at any depth, or NULL if there is none of those roles. */
static field **choose(field *message, unsigned roles) {
    choice c = {roles, 0, NULL};
    consider(message, &c);
    return c.link;
}

/* Small, or at the edge of a limit or a type. */
static uint64_t telling_integer(uint64_t old) {
    static const int powers[] = {3, 4, 5, 6, 7, 8, 10, 12, 16, 20, 24, 31, 32, 40, 47, 48, 62, 63};
    uint64_t edge = ((uint64_t)1 << powers[below(COUNT(powers))]) - 1 + below(3);
    switch (below(8)) {
    case 0: return old + 1;
    case 1: return old - 1;
    case 2: return 0 - (uint64_t)below(5);
    case 3: return below(4) ? edge : 0 - edge;
    case 4: return edge;
    default: return below(5);
    }
}

static uint64_t telling_size(uint64_t old) {
    uint64_t size = telling_integer(old);
    return size > INT64_MAX ? 0 - size : size;
}

static float telling_float(void) {
    static const float floats[] = {0,      1,    -1,    0.5f,  2,        3,         1e-3f,
                                   1e-40f, 1e5f, 1e10f, 1e30f, INFINITY, -INFINITY, NAN};
    return floats[below(COUNT(floats))];
}

/* ---- Changing ---- */

static void change_element(field *f) {
    size_t size = f->size % 8 || below(3) == 0 ? 4 : 8;
    if (f->size < size) return;
    uint8_t *element = f->bytes + below((int)(f->size / size)) * size;
    uint64_t integer = 0;
    float real = telling_float();
    memcpy(&integer, element, size);
    integer = telling_integer(integer);
    memcpy(element, size == 4 && below(3) ? (void *)&real : (void *)&integer, size);
}

static void change_bytes(field *f) {
    size_t room = f->size + ROOM_TO_GROW;
    f->bytes = (uint8_t *)memcpy(tree_bytes(room), f->bytes, f->size);
    f->size = LLVMFuzzerMutate(f->bytes, f->size, room);
}

static void change_value(field *f) {
    if (f->role == ELEMENT_TYPE)
        f->value = below(below(4) ? ONNX_BFLOAT16 + 1 : ONNX_ELEMENT_TYPE_COUNT);
    else if (f->role == SIZE) f->value = telling_size(f->value);
    else if (f->tag % 8 == VARINT) f->value = telling_integer(f->value);
    else if (f->tag % 8 != DELIMITED || f->role == RAW_DATA) change_element(f);
    else change_bytes(f);
}

/* Sizes and types that agreed go on agreeing. */
static void replace_everywhere(field *message, role r, uint64_t old, uint64_t value) {
    for (field *f = message->first; f; f = f->next) {
        if (f->role == r && f->value == old) f->value = value;
        replace_everywhere(f, r, old, value);
    }
}

static void insert(field **link, const field *original) {
    field *copy = copy_of(original);
    copy->tag = (*link)->tag;
    copy->next = *link;
    *link = copy;
}

/* Puts one of the donor's fields before one with the same role, or in its place. */
static void transplant(field *model, field *donor, unsigned roles) {
    field **to = choose(model, roles), **from = to ? choose(donor, ROLE((*to)->role)) : NULL;
    if (!from) return;
    insert(to, *from);
    if ((*to)->role == OPERATOR || below(2)) (*to)->next = (*to)->next->next;
}

static void change_one(field *model, unsigned roles) {
    field **link = choose(model, roles);
    if (link) change_value(*link);
}

static void change_all_alike(field *model, unsigned roles) {
    field **link = choose(model, roles);
    if (!link) return;
    field changed = **link;
    change_value(&changed);
    replace_everywhere(model, changed.role, (*link)->value, changed.value);
}

static void remove_one(field *model, unsigned roles) {
    field **link = choose(model, roles);
    if (link) *link = (*link)->next;
}

static void repeat_one(field *model, unsigned roles) {
    field **link = choose(model, roles);
    if (link) insert(link, *link);
}

static void shuffle(field *model, unsigned roles) { transplant(model, model, roles); }

static void mutate(field *model) {
    enum { LISTED = ROLE(INTEGER) | ROLE(SIZE) | ROLE(DIMENSION) };
    /* What seldom leaves a model that loads is rare. The shares add up to 100. */
    static const struct {
        uint32_t share;
        unsigned roles;
        void (*apply)(field *model, unsigned roles);
    } mutations[] = {
        {30, ROLE(SIZE), change_all_alike},
        {8, ROLE(ELEMENT_TYPE), change_all_alike},
        {25, ROLE(INTEGER) | ROLE(RAW_DATA) | ROLE(REAL), change_one},
        {8, ROLE(SIZE), change_one},
        {4, ROLE(MODEL) - 1, change_one},
        {7, LISTED | ROLE(ATTRIBUTE), remove_one},
        {2, ANY_ROLE, remove_one},
        {7, LISTED, repeat_one},
        {2, ANY_ROLE, repeat_one},
        {7, ROLE(TENSOR_NAME) | ROLE(SHAPE) | ROLE(OPERATOR), shuffle},
    };
    int i = 0;
    for (uint32_t lot = below(100); lot >= mutations[i].share; i++) lot -= mutations[i].share;
    mutations[i].apply(model, mutations[i].roles);
}

/* Repeats or cuts each tensor's data to fit its shape and type. */
static void mend_tensors(field *message) {
    double bits = 1;
    field *data = NULL;
    for (field *f = message->first; f; f = f->next) {
        if (f->role == SIZE) bits *= (double)f->value;
        if (f->role == ELEMENT_TYPE) bits *= onnx_element_bits((int64_t)f->value);
        if (f->role == RAW_DATA) data = f;
        mend_tensors(f);
    }
    if (!data || !(bits <= 8 * LARGEST_MENDED_TENSOR)) return;
    size_t size = ((size_t)bits + 7) / 8;
    uint8_t *bytes = tree_bytes(size);
    for (size_t i = 0; data->size && i < size; i++) bytes[i] = data->bytes[i % data->size];
    data->bytes = bytes;
    data->size = size;
}

/* ---- libFuzzer's hooks ---- */

size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t room, unsigned seed) {
    random_state = seed;
    forget_trees();
    field *model = below(32) ? decode_model(data, size) : NULL;
    if (!model) return LLVMFuzzerMutate(data, size, room);
    mutate(model);
    if (below(32)) mend_tensors(model);
    return encode_model(model, data, room);
}

size_t LLVMFuzzerCustomCrossOver(const uint8_t *data, size_t size, const uint8_t *donor_data,
                                 size_t donor_size, uint8_t *out, size_t room, unsigned seed) {
    random_state = seed;
    forget_trees();
    field *model = decode_model(data, size), *donor = decode_model(donor_data, donor_size);
    if (!model || !donor || below(6)) return 0; /* libFuzzer then mutates instead */
    transplant(model, donor,
               ROLE(OPERATOR) | ROLE(ATTRIBUTE) | ROLE(SHAPE) | ROLE(RAW_DATA) | ROLE(OPSET));
    mend_tensors(model);
    return encode_model(model, out, room);
}
