#include "codegen/kernel_desc.h"

enum { FI__USUAL_FIELDS = 96, FI__LABEL_BITS = 21 };

/* ---- Arguments ---- */

static fi__field *fi__add_field(fi__kernel_desc *d, const char *type, const char *name, int size,
                                fi__size bits) {
    int alignment = FI__MIN(size, 64); /* that of a TensorMap */
    fi__field field = {
        type, d->prefix, name,  size, (d->argument_bytes + alignment - 1) & -alignment,
        bits, NULL,      false, NULL, 0};
    FI__RESERVE(d->program->job, d->program->memory, d->fields, FI__USUAL_FIELDS);
    d->argument_bytes = field.at + size;
    FI__PUSH_IN(d->program->job, d->program->memory, d->fields, field);
    return &d->fields.items[d->fields.count - 1];
}

/* Division by a magic number: for x < 2^31, x / divisor is (x * multiplier / 2^32 + x) >> shift. */
static int64_t fi__divisor_bits(const int64_t *divisor) {
    uint64_t shift = 0, d = (uint64_t)*divisor;
    while ((uint64_t)1 << shift < d) shift++;
    return (int64_t)((((((uint64_t)1 << shift) - d) << 32) / d + 1) | shift << 32);
}

static fi__size fi__byte_offset(const fi__memref *memref, fi__size offset) {
    return fi__size_times(offset, (int64_t)fi_type_size(memref->type));
}

void fi__set(fi__kernel_desc *d, const char *name, int64_t value) {
    fi__setting setting = {name, value, FI_NO_TYPE, false};
    FI__PUSH_IN(d->program->job, d->program->memory, d->settings, setting);
}

void fi__set_macro(fi__kernel_desc *d, const char *name, int64_t value) {
    fi__set(d, name, value);
    d->settings.items[d->settings.count - 1].is_macro = true;
}

void fi__set_type(fi__kernel_desc *d, const char *name, fi_type type) {
    fi__setting setting = {name, 0, type, false};
    FI__PUSH_IN(d->program->job, d->program->memory, d->settings, setting);
}

void fi__pass_float(fi__kernel_desc *d, const char *name, float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    fi__add_field(d, "float", name, 4, fi__fixed(bits));
}

void fi__pass_int(fi__kernel_desc *d, const char *name, fi__size value) {
    fi__add_field(d, "int", name, 4, value);
}

void fi__pass_long(fi__kernel_desc *d, const char *name, fi__size value) {
    fi__add_field(d, "i64", name, 8, value);
}

int fi__pass_longs(fi__kernel_desc *d, const char *name, int count) {
    fi__field *field = fi__add_field(d, "i64", name, 8, fi__fixed(0));
    field->count = count;
    d->argument_bytes = field->at + 8 * count;
    return field->at;
}

void fi__pass_size(fi__kernel_desc *d, const char *name, fi__size value) {
    fi__add_field(d, "Index", name, d->program->is_wide ? 8 : 4, value);
}

void fi__pass_divisor(fi__kernel_desc *d, const char *name, fi__size divisor) {
    fi__add_field(d, "Divisor", name, 8, fi__size_call(fi__divisor_bits, &divisor, 1));
}

static fi__field *fi__pass_memref(fi__kernel_desc *d, const char *type, const char *name, int size,
                                  const fi__memref *memref) {
    fi__job *job = d->program->job;
    fi__field *field = fi__add_field(d, type, name, size, fi__byte_offset(memref, memref->offset));
    field->buffer = memref->buffer;
    field->memref = FI__COPY(job, d->program->memory, fi__memref, memref, 1);
    return field;
}

void fi__pass_pointer(fi__kernel_desc *d, const char *name, const fi__memref *memref) {
    fi__pass_memref(d, "const char *", name, 8, memref);
}

void fi__pass_output(fi__kernel_desc *d, const char *name, const fi__memref *memref) {
    fi__pass_memref(d, "char *", name, 8, memref)->is_written = true;
}

void fi__pass_tensor_map(fi__kernel_desc *d, const char *name, const fi__memref *memref) {
    fi__pass_memref(d, "TensorMap", name, 128, memref);
}

/* ---- The program ---- */

fi__expr fi__tail_of(const fi__program *p, fi__expr access) {
    if (!access->varies || !p->tail) return NULL;
    if (!access->is_vector) return p->tail;
    /* An aligned vector that starts inside one of our buffers also ends inside it. */
    bool may_overshoot = access->form == FI__LOAD ? access->memref->buffer->storage != FI__IN_SLOT
                                                  : access->memref->owns_padding;
    return may_overshoot ? NULL : p->tail;
}

int fi__fetched_registers(const fi__program *p, int pixels) {
    int registers = 0;
    FI__EACH (fi__expr, e, p->expressions) {
        if (!fi__is_fetched(*e)) continue;
        fi__expr address = (*e)->operands[0];
        bool is_per_channel = address->form == FI__SUM && address->index.count == 1;
        registers += p->lanes * (int)fi_type_size((*e)->type) / 4 * (is_per_channel ? 1 : pixels);
    }
    return registers;
}

/* Numbers the expressions that the stores need. */
static void fi__label_live(fi__kernel_desc *d) {
    fi__program *p = d->program;
    if (p->tail) p->tail->label = 1;
    if (d->operand) d->operand->label = 1;
    for (int id = p->expressions.count - 1; id >= 0; id--) {
        fi__expr e = p->expressions.items[id];
        if (e->form == FI__STORE) e->label = 1;
        for (int i = 0; e->label && i < 3; i++)
            if (e->operands[i]) e->operands[i]->label = 1;
        for (int i = 0; e->label && i < e->index.count; i++) e->index.terms[i].atom->label = 1;
    }
    int count = 0;
    FI__EACH (fi__expr, e, p->expressions)
        if ((*e)->label) (*e)->label = ++count;
}

static bool fi__is_weight_load(fi__expr e) {
    return e->form == FI__LOAD && fi__is_filled_once(e->memref->buffer);
}

/* Weights that wait in registers while a team adds up its row would crowd out other teams. */
static void fi__put_off_weights(const fi__program *p) {
    fi__phase *first_use = FI__KEEP(p->job, p->memory, fi__phase, p->expressions.count);
    for (int id = 0; id < p->expressions.count; id++) first_use[id] = INT32_MAX;
    for (int id = p->expressions.count - 1; id >= 0; id--) {
        fi__expr e = p->expressions.items[id];
        if (!e->label) continue;
        if (fi__is_weight_load(e) && first_use[id] % 2 == 0) e->phase = first_use[id];
        for (int i = 0; i < 3; i++) {
            if (!e->operands[i]) continue;
            fi__phase *earliest = &first_use[e->operands[i]->id];
            *earliest = FI__MIN(*earliest, e->form == FI__TOTAL ? e->phase - 1 : e->phase);
        }
    }
}

/* Weights usually come from device memory, so a few are prefetched before the wait. */
static bool fi__bring_weights_forward(const fi__program *p) {
    const int most_bytes = 128; /* for a thread */
    int bytes = 0;
    FI__EACH (fi__expr, e, p->expressions)
        if ((*e)->label && !(*e)->phase && fi__is_weight_load(*e))
            bytes += ((*e)->varies ? p->lanes : 1) * FI__MAX((int)fi_type_size((*e)->type), 2);
    if (bytes > most_bytes) return false;
    FI__EACH (fi__expr, each, p->expressions) {
        fi__expr e = *each;
        bool waits = e->form == FI__TOTAL || e->form == FI__LOAD || e->form == FI__STORE;
        bool is_early = !e->phase && (!waits || fi__is_weight_load(e));
        for (int i = 0; i < 3; i++) is_early &= !e->operands[i] || e->operands[i]->phase < 0;
        for (int i = 0; i < e->index.count; i++) is_early &= e->index.terms[i].atom->phase < 0;
        if (is_early) e->phase = FI__BEFORE_WAIT;
    }
    return true;
}

/* ---- The key. It takes in all that source.c reads, and passes what that leaves out. ---- */

static fi__key fi__complete_sum(fi__kernel_desc *d, fi__key key, fi__index sum) {
    for (const fi__term *term = sum.terms; term && term < sum.terms + sum.count; term++) {
        bool is_built_in = fi__is_built_in(d->program, term->factor);
        if (!is_built_in) fi__pass_size(d, NULL, term->factor);
        key = fi__mix(key, (uint64_t)term->atom->label << 32 |
                               (is_built_in ? (uint32_t)fi__pin(term->factor) : 0));
    }
    bool has_offset = !fi__surely_is(sum.offset, 0);
    if (has_offset) fi__pass_size(d, NULL, sum.offset);
    return fi__mix(key, has_offset);
}

static fi__key fi__complete_access(fi__kernel_desc *d, fi__key key, fi__expr e) {
    if (fi__is_in_shared(e)) {
        fi__pass_int(d, NULL, fi__byte_offset(e->memref, e->number));
        return fi__mix(key, UINT64_MAX);
    }
    fi__field *pointer = fi__add_field(d, "char *", NULL, 8, fi__byte_offset(e->memref, e->number));
    pointer->buffer = e->memref->buffer;
    pointer->is_written = e->form == FI__STORE;
    fi__expr tail = fi__tail_of(d->program, e);
    return fi__mix(key,
                   2 * (uint64_t)(tail ? tail->label : 0) + fi__is_filled_once(pointer->buffer));
}

static fi__key fi__complete_expression(fi__kernel_desc *d, fi__key key, fi__expr e) {
    uint64_t operands = 0;
    for (int i = 0; i < 3; i++)
        operands =
            operands << FI__LABEL_BITS | (uint64_t)(e->operands[i] ? e->operands[i]->label : 0);
    key = fi__mix(fi__mix(key, operands), (uint64_t)e->phase << 32 | e->form | e->type << 8 |
                                              e->op << 16 | e->is_vector << 24 | e->varies << 25);
    e->first_field = d->fields.count;
    switch (e->form) {
    case FI__NAMED: return fi__mix_string(key, e->name);
    case FI__SUM: return fi__complete_sum(d, key, e->index);
    case FI__QUOTIENT:
    case FI__REMAINDER:
        if (e->is_fixed) return fi__mix_size(key, e->number);
        if (e->form == FI__QUOTIENT && !d->program->is_wide) fi__pass_divisor(d, NULL, e->number);
        else fi__pass_size(d, NULL, e->number);
        return key;
    case FI__INSIDE:
    case FI__POSITION: fi__pass_size(d, NULL, e->number); return key;
    case FI__IMMEDIATE:
        fi__add_field(d, fi__stored_type(e->type), NULL, (int)fi_type_size(e->type), e->number);
        return key;
    case FI__COMPUTE:
    case FI__TOTAL: return fi__mix_size(e->name ? fi__mix_string(key, e->name) : key, e->number);
    default: return fi__complete_access(d, key, e);
    }
}

/* Names are literals, so their addresses stand for them. */
static fi__key fi__declarations_key(const fi__kernel_desc *d) {
    const fi__program *p = d->program;
    const int64_t form[] = {
        d->skeleton,         d->store_op, d->most_threads, d->is_unrolled ? fi__pin(d->steps) : -1,
        d->lanes_are_summed, p->is_wide,  p->lanes,        fi__fetched_registers(p, 1) != 0};
    fi__key key = fi__mix_bytes(fi__mix_string(0, d->name), form, sizeof form);
    key = fi__mix_bytes(key, d->settings.items, (size_t)d->settings.count * sizeof(fi__setting));
    FI__EACH (fi__field, field, d->fields)
        key = fi__mix((key + (uint64_t)field->count) ^ (uintptr_t)field->name,
                      (uintptr_t)field->type ^ (uint64_t)(uintptr_t)field->prefix << 16);
    return key;
}

static fi__key fi__complete_program(fi__kernel_desc *d) {
    fi__program *p = d->program;
    fi__label_live(d);
    if (d->skeleton == FI__REDUCE_SKELETON && !fi__bring_weights_forward(p)) fi__put_off_weights(p);
    fi__key key = fi__declarations_key(d);
    if (d->operand) key = fi__mix(key, (uint64_t)d->operand->label);
    FI__EACH (fi__expr, e, p->expressions)
        if ((*e)->label) key = fi__complete_expression(d, key, *e);
    return key;
}

static fi__key fi__complete_prologue(fi__kernel_desc *d) {
    fi__kernel_desc rows = fi__prologue_desc(d);
    fi__key key = fi__complete_program(&rows);
    d->fields = rows.fields;
    d->argument_bytes = rows.argument_bytes;
    return key;
}

fi__key fi__complete_desc(fi__kernel_desc *d) {
    if (d->prologue) d->prologue->is_wide = d->program->is_wide |= d->prologue->is_wide;
    if (!fi__surely_is(d->items, 0)) fi__pass_size(d, "items", d->items);
    if (!fi__surely_is(d->steps, 0)) fi__pass_size(d, "steps", d->steps);
    fi__key key = fi__complete_program(d);
    if (d->prologue) key = fi__mix(key, fi__complete_prologue(d));
    if (!d->reads_table) return key;
    fi__add_field(d, "const i64 *", "table", 8, fi__fixed(0));
    FI__EACH (fi__field, field, d->fields) key = fi__mix(key, 1 + fi__is_varying(field));
    return key;
}
