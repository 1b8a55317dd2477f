/* The numbers that a segment starts from, and which of them a plan leaves open. */
#include "runtime/planning.h"

/* A search for pins has plans of its own, which no other run finds. */
static fi__key fi__key_for_purpose(const fi__request *request, fi__key key) {
    return request->purpose == FI__FOR_PINS ? fi__mix(key, FI__FOR_PINS) : key;
}

fi__site fi__first_site(fi__job *job, const fi__request *request) {
    fi_context *context = request->context;
    fi__site site = {request, NULL, fi__key_for_purpose(request, 0), &context->cache.known,
                     NULL,    0};
    FI__RESERVE(job, &context->memory, context->variables, request->input_count * FI_MAX_RANK + 1);
    site.variables = context->variables.items;
    for (int i = 0; i < request->input_count; i++) {
        const fi_tensor *input = &request->inputs[i];
        if (!fi__is_given(input)) continue;
        site.key = fi__mix(site.key, (uint64_t)i << 8 | (uint64_t)input->rank);
        for (int axis = 0; axis < input->rank; axis++)
            site.variables[site.count++] = input->shape[axis];
    }
    return site;
}

fi__site fi__next_site(fi__job *job, const fi__request *request, fi__slot_cache *cache,
                       const fi__continuation *continuation, const int64_t *values) {
    fi_context *context = request->context;
    fi__key key = fi__run_continuation(job, cache, continuation, values);
    fi__site site = {request,       continuation, fi__key_for_purpose(request, key),
                     &cache->known, NULL,         0};
    FI__RESERVE(job, &context->memory, context->variables,
                continuation->carried.count + cache->known.variables.count + 1);
    site.variables = context->variables.items;
    FI__EACH (fi__size, size, continuation->carried)
        site.variables[site.count++] = fi__value_in(values, *size);
    FI__EACH (int64_t, value, cache->known.variables) site.variables[site.count++] = *value;
    return site;
}

/* ---- What has been seen ---- */

fi__sightings *fi__sightings_at(fi__job *job, const fi__site *site, int variable) {
    fi__key place = site->continuation ? (uint64_t)site->continuation->node : site->key;
    return fi__sightings_of(job, fi__model_at(site),
                            fi__mix(place, (uint64_t)(variable - fi__carried_count(site))));
}

fi__sightings *fi__sightings_of(fi__job *job, fi_model *model, fi__key key) {
    fi__sightings *sightings = (fi__sightings *)fi__table_get(&model->sightings, key);
    if (sightings) return sightings;
    const fi__sightings unseen = {{INT64_MAX, INT64_MIN}, {INT64_MAX, INT64_MIN}};
    sightings = FI__COPY(job, &model->memory, fi__sightings, &unseen, 1);
    fi__table_put(job, &model->memory, &model->sightings, key, sightings);
    return sightings;
}

static void fi__stretch_to(fi__interval *interval, int64_t value) {
    interval->least = FI__MIN(interval->least, value);
    interval->most = FI__MAX(interval->most, value);
}

void fi__note_sighting(fi__job *job, const fi__site *site) {
    for (int i = fi__carried_count(site); i < site->count; i++) {
        fi__sightings *sightings = fi__sightings_at(job, site, i);
        fi__stretch_to(&sightings->seen, site->variables[i]);
        if (site->request->purpose >= FI__FOR_COVERAGE && !site->request->covering)
            fi__stretch_to(&sightings->prepared, site->variables[i]);
    }
}

/* Empty sightings are the mark. */
void fi__note_exact_plan(fi__job *job, const fi__site *site) {
    fi__sightings_of(job, fi__model_at(site), fi__key_with_variables(site));
}

bool fi__had_exact_plan(const fi__site *site) {
    return fi__table_get(&fi__model_at(site)->sightings, fi__key_with_variables(site)) != NULL;
}

/* ---- Unknowns ---- */

/* The top bucket of the inputs' prepared range ends with it, so that its memory is no more than the
   largest shape needs. */
static fi__interval fi__bounds_for(fi__job *job, const fi__site *site, int variable,
                                   bool is_exact) {
    int64_t value = site->variables[variable];
    fi__interval bucket = fi__bucket_of(value), only = {value, value};
    if (variable < fi__carried_count(site)) return bucket;
    if (site->continuation && site->request->purpose == FI__FOR_RANGE) return bucket;
    const fi__sightings *sightings = fi__sightings_at(job, site, variable);
    if (is_exact || (sightings->seen.least >= value && sightings->seen.most <= value)) return only;
    if (!site->continuation && value <= sightings->prepared.most)
        bucket.most = FI__MIN(bucket.most, sightings->prepared.most);
    return bucket;
}

/* Axes with one name need not be equal, but where they are, that is unlikely to be chance. */
static void fi__find_twins(fi__job *job, const fi__site *site, fi__unknown *unknowns) {
    const fi__request *request = site->request;
    fi__table firsts = FI__ZERO;
    fi__unknown *own = unknowns;
    for (int i = 0; i < request->input_count; i++) {
        const fi_tensor_info *info = &fi__model_at(site)->script->inputs[i];
        int rank = fi__is_given(&request->inputs[i]) ? request->inputs[i].rank : 0;
        for (int axis = 0; axis < rank; axis++, own++) {
            if (axis >= info->rank || !*info->symbols[axis]) continue;
            fi__key key = fi__mix_string((uint64_t)own->value, info->symbols[axis]);
            key = fi__mix_bytes(key, &own->bounds, sizeof own->bounds);
            const fi__unknown *first = (const fi__unknown *)fi__table_get(&firsts, key);
            if (first) own->twin = (int)(first - unknowns);
            else fi__table_put(job, &job->scratch, &firsts, key, own);
        }
    }
}

fi__unknowns fi__open_unknowns(fi__job *job, const fi__site *site) {
    const fi__request *request = site->request;
    fi__unknowns unknowns = FI__ZERO;
    for (int i = 0; i < site->count; i++) {
        fi__unknown unknown = {site->variables[i], fi__bucket_of(site->variables[i]), -1, false,
                               FI__ZERO};
        FI__PUSH(job, unknowns, unknown);
    }
    if (site->continuation || !unknowns.count) return unknowns;
    fi__unknown *own = unknowns.items;
    for (int i = 0; i < request->input_count; i++) {
        int rank = fi__is_given(&request->inputs[i]) ? request->inputs[i].rank : 0;
        for (int axis = 0; axis < rank; axis++, own++)
            if (!fi__is_dynamic_axis(&fi__model_at(site)->script->inputs[i], axis))
                own->bounds.least = own->bounds.most = own->value;
    }
    fi__find_twins(job, site, unknowns.items);
    return unknowns;
}

fi__segment fi__import_openly(fi__job *job, const fi__site *site, fi__tape *tape) {
    const fi__size *sizes = fi__declare_unknowns(job, tape, fi__open_unknowns(job, site));
    return fi__import_segment(job, fi__model_at(site)->script, site->request->inputs,
                              site->request->input_count, site->continuation, site->known, sizes);
}

fi__unknowns fi__draft_unknowns(fi__job *job, const fi__site *site, bool is_exact) {
    if (site->request->purpose == FI__FOR_PINS && !is_exact) return fi__open_unknowns(job, site);
    fi__unknowns unknowns = {FI__NEW(job, fi__unknown, site->count + 1), site->count, site->count};
    for (int i = 0; i < site->count; i++) {
        unknowns.items[i].value = site->variables[i];
        unknowns.items[i].bounds = fi__bounds_for(job, site, i, is_exact);
        unknowns.items[i].twin = -1;
    }
    if (!site->continuation) fi__find_twins(job, site, unknowns.items);
    return unknowns;
}
