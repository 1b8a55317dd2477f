/* A CUDA graph freezes its kernels' arguments, and a step of a loop changes a few: lengths, and the
   caller's addresses. So a first launch writes those to a table in device memory, and the kernels
   add them to the frozen ones. One graph then serves all the steps. */
#include "tactics/tactics.h"

enum {
    FI__MOST_ENTRIES_AT_ONCE = 480, /* they fit in a kernel's arguments */
    FI__MOST_BLOCKS_WITH_SPARES = 1024
};

/* A number, or else an address. */
typedef struct fi__moved_argument {
    fi__buffer *buffer;
    fi__size size;
} fi__moved_argument;

typedef struct fi__argument_table {
    fi__lowering *l;
    fi__buffer *buffer;
    FI__ARRAY(fi__moved_argument) entries;
    fi__table starts;  /* by the key of a launch's entries; layers have the same ones */
    bool has_counters; /* some launch uses them, and not only a candidate that was tried */
} fi__argument_table;

/* Takes what varies out of the argument at that place. */
static fi__moved_argument fi__take_argument(const fi__script *script, fi__launch *launch, int at) {
    fi__moved_argument entry = FI__ZERO;
    FI__EACH (fi__size_argument, argument, launch->size_arguments)
        if (argument->at == at) entry.size = argument->size;
    FI__EACH (fi__reference, reference, launch->references) {
        if (reference->at != at) continue;
        const fi__buffer *buffer = reference->buffer;
        entry.size = reference->offset;
        if (buffer->storage == FI__IN_SLOT && fi__is_callers_slot(script, buffer->slot)) {
            entry.buffer = reference->buffer;
            *reference = launch->references.items[--launch->references.count];
            break;
        }
        if (fi__is_fixed(entry.size)) entry.size = fi__fixed(0);
        else reference->offset = fi__fixed(0);
    }
    return entry;
}

static void fi__move_to_table(fi__argument_table *t, fi__launch *launch) {
    fi__job *job = t->l->job;
    int start = t->entries.count;
    fi__key key = 0;
    bool varies = false;
    FI__EACH (int, at, launch->table_fields) {
        fi__moved_argument entry = fi__take_argument(t->l->script, launch, *at);
        key = fi__mix_size(fi__mix(key, entry.buffer ? (uint64_t)entry.buffer->slot + 1 : 0),
                           entry.size);
        varies |= entry.buffer || !fi__is_fixed(entry.size);
        FI__PUSH(job, t->entries, entry);
    }
    if (!varies) {
        t->entries.count = start;
        return;
    }
    launch->reads_table = true;
    launch->size_arguments.count = 0;
    int *earlier = FI__TOUCH(job, int, t->starts, key);
    if (*earlier) t->entries.count = start;
    else *earlier = start + 1;
    fi__reference table = {launch->table_at, false, t->buffer, 0,
                           fi__fixed((*earlier - 1) * (int64_t)sizeof(int64_t))};
    FI__PUSH(job, launch->references, table);
    if (launch->allows_spare_blocks && fi__most(launch->blocks) <= FI__MOST_BLOCKS_WITH_SPARES)
        launch->blocks = fi__fixed(fi__most(launch->blocks));
}

const fi__memref *fi__arrival_counters(fi__lowering *l) {
    if (l->counters.buffer) return &l->counters;
    l->counters.type = FI_U32;
    l->counters.buffer = FI__NEW(l->job, fi__buffer, 1);
    l->counters.buffer->storage = FI__IN_ARENA;
    l->counters.buffer->holds_counters = true;
    l->counters.buffer->bytes = fi__fixed(FI__COUNTER_BYTES);
    return &l->counters;
}

/* The rows of one lie far apart, as `Extremes` in common.cuh expects, with others in between. */
void fi__place_extremes(fi__lowering *l) {
    enum { ROW = 64, SIDE_BY_SIDE = ROW / 2, PAGE = FI__EXTREME_ROWS * ROW };
    fi__memref *all = &l->extremes;
    int64_t count = 0;
    FI__EACH (fi__group, group, l->schedule->groups) {
        fi__value node = group->extremes ? group->extremes : group->anchor;
        if (!node || node->primitive != FI__EXTREMES) continue;
        fi__memref own = fi__new_memref(l->job, node, FI_F32, 1);
        if (!count) *all = own;
        own.buffer = all->buffer;
        own.strides[0] = fi__fixed(ROW);
        own.offset = fi__fixed(count / SIDE_BY_SIDE * PAGE + count % SIDE_BY_SIDE * 2);
        fi__table_put(l->job, &l->job->scratch, &l->destinations, node->key,
                      FI__COPY(l->job, &l->job->scratch, fi__memref, &own, 1));
        all->value = NULL;
        all->reach = fi__ceil_div(++count, SIDE_BY_SIDE) * PAGE;
        all->buffer->bytes = fi__fixed(all->reach * (int64_t)sizeof(float));
    }
}

static void fi__add_table_writer(fi__argument_table *t, int first, int count) {
    fi__lowering *l = t->l;
    fi__kernel_desc d = fi__plain_desc(l, "write_arguments", 1, NULL);
    fi__memref table = FI__ZERO;
    table.buffer = t->buffer;
    table.type = FI_I64;
    table.offset = fi__fixed(first);
    table.reach = count;
    fi__pass_output(&d, "table", &table);
    fi__pass_fixed(&d, "count", count);
    fi__pass_output(&d, "counters", t->has_counters ? &l->counters : &table);
    fi__pass_fixed(&d, "counter_count", t->has_counters ? FI__ARRIVAL_COUNTERS : 0);
    fi__pass_output(&d, "extremes", l->extremes.buffer ? &l->extremes : &table);
    fi__pass_fixed(&d, "extreme_count", l->extremes.reach);
    int at = fi__pass_longs(&d, "entries", count <= 32 ? 32 : FI__MOST_ENTRIES_AT_ONCE);
    fi__launch *launch = fi__add_kernel(l, &d, "arguments", fi__fixed(1));
    for (int i = 0; i < count; i++, at += (int)sizeof(int64_t)) {
        const fi__moved_argument *entry = &t->entries.items[first + i];
        fi__reference address = {at, false, entry->buffer, 0, entry->size};
        fi__size_argument number = {at, (int)sizeof(int64_t), entry->size};
        if (entry->buffer) FI__PUSH(l->job, launch->references, address);
        else FI__PUSH(l->job, launch->size_arguments, number);
    }
    launch->writes_table = launch->takes_any_data = true;
    launch->boundary = "it passes on the lengths and addresses of this step";
}

void fi__pass_through_table(fi__lowering *l) {
    fi__argument_table t = {l, FI__NEW(l->job, fi__buffer, 1), FI__ZERO, FI__ZERO, false};
    fi__launches others = l->launches, none = FI__ZERO;
    FI__EACH (fi__launch, launch, others)
        if (launch->table_fields.count) fi__move_to_table(&t, launch);
    FI__EACH (fi__launch, launch, others)
        FI__EACH (fi__reference, reference, launch->references)
            t.has_counters |= reference->buffer == l->counters.buffer;
    const fi__moved_argument unused = FI__ZERO;
    if (!t.entries.count && (t.has_counters || l->extremes.buffer))
        FI__PUSH(l->job, t.entries, unused);
    if (!t.entries.count) return;
    t.buffer->storage = FI__IN_ARENA;
    t.buffer->bytes = fi__fixed(t.entries.count * (int64_t)sizeof(int64_t));
    l->launches = none;
    for (int first = 0; first < t.entries.count; first += FI__MOST_ENTRIES_AT_ONCE)
        fi__add_table_writer(&t, first,
                             FI__MIN(t.entries.count - first, (int)FI__MOST_ENTRIES_AT_ONCE));
    FI__EACH (fi__launch, launch, others) FI__PUSH(l->job, l->launches, *launch);
}
