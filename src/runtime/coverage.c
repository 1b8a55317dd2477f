/* Covering a range of sizes with plans. The range is cut into cells, one for each combination of
   buckets. A plan that has no guard serves its whole cell. Where it has some, they are evaluated at
   every value of the variables that they read, and whatever fails them is planned in its turn.

   Kernels compile while later cells are planned, and the model gets the plans at the end. */
#include "runtime/planning.h"

#include <math.h>

enum {
    FI__MOST_REFUSALS = 4 * FI__MOST_COVERING_PLANS, /* each costs only an import */
    FI__MOST_UNTIED_CELLS = 512,
    FI__MOST_CARRIED_GROWTH = 64 /* wider bounds are those of a call, and say nothing */
};

/* A number that is larger than any size is the bits of a double. So many make a thousandth. */
#define FI__FLOAT_STEP ((int64_t)1 << 42)

/* What serves some of a cell, or refuses it. */
typedef struct fi__patch {
    const fi__domain *domain;
    const fi__plan *plan; /* NULL for a refusal */
    fi__plan *unshared;   /* the same, while the model does not have it */
} fi__patch;

typedef struct fi__coverage {
    fi__job *job;
    fi__site site; /* its variables are the point that is being looked at */
    fi__run_state known;
    fi__interval *ranges; /* by variable */
    fi__domain pattern;   /* its twins and ties hold throughout the range */
    FI__ARRAY(fi__patch) patches;
    fi__batch *kernels;
    FI__ARRAY(int64_t) values;
    int refusals, points;
} fi__coverage;

static bool fi__is_past_limit(const fi__coverage *c) {
    return c->patches.count - c->refusals >= FI__MOST_COVERING_PLANS ||
           c->refusals >= FI__MOST_REFUSALS || c->points >= FI__MOST_COVERED_POINTS;
}

static bool fi__is_walked(const fi__coverage *c, int variable) {
    return fi__is_free(&c->pattern.unknowns.items[variable]);
}

static int64_t *fi__room_for_values(fi__coverage *c, const fi__domain *domain) {
    FI__RESERVE(c->job, &c->job->scratch, c->values, domain->recording.formulas.count + 1);
    return c->values.items;
}

static void fi__complete_point(fi__coverage *c) {
    fi__follow_ties(&c->pattern, c->site.variables, fi__room_for_values(c, &c->pattern));
}

/* ---- The range ---- */

/* What data decide is covered a little beyond what the preparations' data gave. */
static fi__interval fi__range_of(fi__job *job, const fi__site *site, int variable) {
    int64_t value = site->variables[variable];
    fi__interval range = {value, value};
    if (variable < fi__carried_count(site)) {
        fi__size carried = site->continuation->carried.items[variable];
        fi__interval bounds = {fi__least(carried), fi__most(carried)};
        bool is_narrow = bounds.least >= 0 && bounds.most / FI__MOST_CARRIED_GROWTH <= bounds.least;
        return is_narrow ? bounds : range;
    }
    const fi__sightings *sightings = fi__sightings_at(job, site, variable);
    range.least = FI__MIN(sightings->prepared.least, value);
    range.most = FI__MAX(sightings->prepared.most, value);
    if (!site->continuation || range.least == range.most || range.least < 0 ||
        range.most > FI__MAX_ELEMENTS)
        return range;
    range.least = (range.least + 1) / 2;
    range.most = fi__bucket_of(range.most + range.most / 4).most;
    return range;
}

/* The slots hold what the real run left, at its sizes and no others. */
static const void *fi__refuse_to_read(fi__job *job, void *data, int slot, size_t bytes,
                                      bool may_wait) {
    (void)data, (void)slot, (void)bytes, (void)may_wait;
    fi__fail(job, FI_ERROR_UNSUPPORTED, "a loop's condition takes a run to know");
}

/* ---- Patches ---- */

/* Those of the point's cell, with the pattern's twins and ties. */
static fi__unknowns fi__cell_unknowns(const fi__coverage *c) {
    fi__unknowns unknowns = fi__draft_unknowns(c->job, &c->site, false);
    for (int i = 0; i < unknowns.count; i++) {
        const fi__unknown *kept = &c->pattern.unknowns.items[i];
        unknowns.items[i].twin = kept->twin;
        unknowns.items[i].is_tied = kept->is_tied;
        unknowns.items[i].tie = kept->tie;
    }
    return unknowns;
}

/* Only a failure of the GPU or the host ends the covering: the model need not take every size. */
static bool fi__plan_point(fi__coverage *c, fi__planning *p) {
    p->site = &c->site;
    p->purpose = FI__FOR_COVERAGE;
    fi_status status = fi__try_planning(c->job, p);
    if (status == FI_ERROR_CUDA || status == FI_ERROR_MEMORY || status == FI_ERROR_INTERNAL)
        fi__fail(c->job, status, "%s", p->error.message);
    return status == FI_OK;
}

static bool fi__has_same_cell(const fi__unknowns *a, const fi__unknowns *b) {
    for (int i = 0; i < a->count; i++) {
        const fi__unknown *x = &a->items[i], *y = &b->items[i];
        if (x->twin != y->twin || x->is_tied != y->is_tied ||
            (fi__is_free(x) && memcmp(&x->bounds, &y->bounds, sizeof x->bounds) != 0))
            return false;
    }
    return true;
}

static const fi__plan *fi__earlier_cover(fi__coverage *c, const fi__unknowns *cell) {
    fi__shared_plan *shared;
    for (int skipped = 0; (shared = fi__find_plan(c->job, &c->site, skipped)); skipped++) {
        fi__release_plan(shared); /* only the holder of the model's lock evicts */
        if (shared->purpose == FI__FOR_COVERAGE &&
            fi__has_same_cell(&shared->plan->domain.unknowns, cell))
            return shared->plan;
    }
    return NULL;
}

static const fi__domain *fi__patch_point(fi__coverage *c) {
    fi__planning p = FI__ZERO;
    p.unknowns = fi__cell_unknowns(c);
    p.domain = FI__NEW(c->job, fi__domain, 1);
    p.defers_kernels = true;
    FI__RESERVE(c->job, &c->job->scratch, c->patches, c->patches.count + 1);
    fi__patch patch = {p.domain, fi__earlier_cover(c, &p.unknowns), NULL};
    if (!patch.plan && fi__plan_point(c, &p)) patch.plan = patch.unshared = p.plan;
    if (patch.plan) patch.domain = &patch.plan->domain;
    else c->refusals++;
    c->patches.items[c->patches.count++] = patch;
    fi__kernel_list absent = FI__ZERO;
    if (patch.unshared) fi__list_absent_kernels(c->job, &patch.plan->launches, &absent);
    fi__add_to_batch(c->job, c->kernels, &absent);
    return patch.domain;
}

static bool fi__imports_point(fi__coverage *c, bool finds_ties, fi__domain *domain) {
    fi__planning p = FI__ZERO;
    p.unknowns = fi__draft_unknowns(c->job, &c->site, false);
    p.domain = domain;
    p.only_imports = true;
    p.finds_ties = finds_ties;
    return fi__plan_point(c, &p);
}

/* A size of 1 may broadcast where no other can differ. So ties only cut short a range that has one
   if it would otherwise be too large. */
static bool fi__can_do_without_ties(const fi__coverage *c) {
    double cells = 1, points = 1;
    bool reaches_one = false;
    for (int i = 0; i < c->site.count; i++) {
        fi__interval range = c->ranges[i];
        if (c->pattern.unknowns.items[i].twin >= 0 || range.least == range.most) continue;
        reaches_one |= range.least <= 1;
        points *= (double)range.most - (double)range.least + 1;
        cells *= 1 + log2((double)FI__MAX(range.most, 1) / (double)FI__MAX(range.least, 1));
    }
    return reaches_one && cells <= FI__MOST_UNTIED_CELLS && points <= FI__MOST_COVERED_POINTS / 8.0;
}

/* Axes with one name and one range vary together, and so do those that the model needs to. A tie is
   needed if the model refuses the size next to it. */
static void fi__find_pattern(fi__coverage *c) {
    int64_t *point = c->site.variables;
    fi__imports_point(c, true, &c->pattern);
    for (int i = 0; i < c->site.count; i++) {
        fi__unknown *unknown = &c->pattern.unknowns.items[i];
        if (unknown->twin >= 0 &&
            memcmp(&c->ranges[i], &c->ranges[unknown->twin], sizeof *c->ranges) != 0)
            unknown->twin = -1;
    }
    bool keeps_ties = !fi__can_do_without_ties(c);
    for (int i = 0; i < c->site.count; i++) {
        fi__unknown *unknown = &c->pattern.unknowns.items[i];
        unknown->is_tied &= keeps_ties;
        if (!unknown->is_tied) continue;
        fi__domain beside = FI__ZERO;
        for (int j = 0; j < c->site.count; j++)
            point[j] += j == i || c->pattern.unknowns.items[j].twin == i;
        unknown->is_tied = !fi__imports_point(c, false, &beside);
        for (int j = 0; j < c->site.count; j++) point[j] = c->pattern.unknowns.items[j].value;
    }
}

/* ---- One cell ---- */

/* Counts down like an odometer, over the variables that are marked. False after the last. */
static bool fi__next_point(fi__coverage *c, const fi__interval *cell, const bool *is_read) {
    int64_t *point = c->site.variables;
    for (int i = 0; i < c->site.count; i++) {
        if (!is_read[i]) continue;
        bool is_last = point[i] <= cell[i].least;
        int64_t step = c->ranges[i].most > FI__MAX_ELEMENTS ? FI__FLOAT_STEP : 1;
        point[i] = is_last ? cell[i].most : FI__MAX(point[i] - step, cell[i].least);
        if (!is_last) return true;
    }
    return false;
}

/* Whether the guards read any variable that was not marked. */
static bool fi__mark_read(fi__coverage *c, const fi__domain *domain, bool *is_read) {
    bool *is_used = FI__NEW(c->job, bool, c->site.count + 1), has_more = false;
    FI__EACH (fi__size_guard, guard, domain->guards)
        fi__mark_variables(c->job, &domain->recording, guard->size, is_used);
    for (int i = 0; i < c->site.count; i++) {
        has_more |= is_used[i] && !is_read[i];
        is_read[i] |= is_used[i];
    }
    return has_more;
}

static bool fi__is_patched(fi__coverage *c, int first) {
    for (int at = c->patches.count - 1; at >= first; at--) {
        const fi__domain *domain = c->patches.items[at].domain;
        if (fi__admits(domain, c->site.variables, fi__room_for_values(c, domain))) return true;
    }
    return false;
}

static void fi__move_to_top(fi__coverage *c, const fi__interval *cell) {
    for (int i = 0; i < c->site.count; i++) c->site.variables[i] = cell[i].most;
}

static void fi__cover_cell(fi__coverage *c, const fi__interval *cell) {
    bool *is_read = FI__NEW(c->job, bool, c->site.count + 1);
    int first = c->patches.count;
    fi__move_to_top(c, cell);
    for (bool goes_on = true; goes_on && !fi__is_past_limit(c); c->points++) {
        fi__complete_point(c);
        if (!fi__is_patched(c, first) && fi__mark_read(c, fi__patch_point(c), is_read))
            fi__move_to_top(c, cell);
        else goes_on = fi__next_point(c, cell, is_read);
    }
}

/* ---- All cells ---- */

static fi__interval fi__cell_at(const fi__coverage *c, int variable, int64_t most) {
    fi__interval cell = {FI__MAX(fi__bucket_of(most).least, c->ranges[variable].least), most};
    return cell;
}

static bool fi__next_cell(const fi__coverage *c, fi__interval *cell) {
    for (int i = 0; i < c->site.count; i++) {
        if (!fi__is_walked(c, i)) continue;
        bool has_lower = cell[i].least > c->ranges[i].least;
        cell[i] = fi__cell_at(c, i, has_lower ? cell[i].least - 1 : c->ranges[i].most);
        if (has_lower) return true;
    }
    return false;
}

/* Whether each shape in it has an input larger than any that was prepared, as the large squares
   between a tall picture and a wide one have. */
static bool fi__is_too_large(fi__coverage *c, const fi__interval *cell) {
    const fi__request *request = c->site.request;
    const int64_t *size = c->site.variables;
    for (int i = 0; i < c->site.count; i++) c->site.variables[i] = cell[i].least;
    fi__complete_point(c);
    for (int i = 0; !c->site.continuation && i < request->input_count; i++) {
        if (!fi__is_given(&request->inputs[i])) continue;
        double elements = 1;
        for (int axis = 0; axis < request->inputs[i].rank; axis++) elements *= (double)*size++;
        if (elements > (double)request->context->model->most_elements[i]) return true;
    }
    return false;
}

static void fi__cover_cells(fi__coverage *c) {
    fi__interval *cell = FI__NEW(c->job, fi__interval, c->site.count + 1);
    for (int i = 0; i < c->site.count; i++) cell[i] = fi__cell_at(c, i, c->ranges[i].most);
    int count = 1;
    while (count < FI__MOST_COVERED_POINTS && fi__next_cell(c, cell)) count++;
    for (int at = 0; at < count && !fi__is_past_limit(c); at++, c->points++) {
        fi__progress(c->job, "preparing", at, count);
        if (!fi__is_too_large(c, cell)) fi__cover_cell(c, cell);
        fi__next_cell(c, cell);
    }
    fi__progress(c->job, "preparing", count, count);
}

static void fi__free_unshared_plans(void *coverage) {
    FI__EACH (fi__patch, patch, ((fi__coverage *)coverage)->patches)
        if (patch->unshared) fi__free_plan(patch->unshared);
}

static void fi__share_patches(fi__coverage *c, fi__cover *covering) {
    FI__EACH (fi__patch, patch, c->patches) {
        if (patch->plan) FI__PUSH_IN(c->job, covering->arena, covering->plans, patch->plan);
        fi__plan *plan = patch->unshared;
        if (!plan) continue;
        patch->unshared = NULL;
        for (int i = 0; i < c->site.count; i++)
            c->site.variables[i] = plan->domain.unknowns.items[i].value;
        fi__release_plan(fi__share_plan(c->job, &c->site, plan, FI__FOR_COVERAGE));
        covering->has_new = true;
    }
}

void fi__cover_range(fi__job *job, const fi__site *site, fi__cover *covering) {
    fi__planner *planner = &fi__model_at(site)->planner;
    fi__coverage c = FI__ZERO;
    fi__cleanup locked, planned;
    fi__lock(job, &locked, &fi__model_at(site)->lock);
    c.job = job;
    c.site = *site;
    c.known = *site->known;
    c.known.host.reader.read = fi__refuse_to_read;
    memset(&c.known.host.results, 0, sizeof c.known.host.results);
    c.known.host.arena = &job->scratch;
    c.site.known = &c.known;
    c.site.variables = FI__NEW(job, int64_t, site->count + 1);
    c.ranges = FI__NEW(job, fi__interval, site->count + 1);
    if (site->continuation) fi__note_sighting(job, site);
    bool varies = false;
    for (int i = 0; i < site->count; i++) {
        c.ranges[i] = fi__range_of(job, site, i);
        c.site.variables[i] = site->continuation ? site->variables[i] : c.ranges[i].most;
        varies |= c.ranges[i].least < c.ranges[i].most;
    }
    if (varies) {
        fi__defer(job, &planned, fi__free_unshared_plans, &c);
        fi__find_pattern(&c);
        c.kernels = fi__open_batch(job, &planner->jit, &planner->device);
        fi__cover_cells(&c);
        fi__finish_batch(job, c.kernels);
        covering->is_partial |= fi__is_past_limit(&c);
        fi__share_patches(&c, covering);
        fi__undo(job);
    }
    fi__undo(job);
}
