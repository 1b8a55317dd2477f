/* A script as a whole: its making, and the names of its nodes. */
#include "import/script.h"

#include "base/text.h"

/* Whatever a step writes may have to be handed to a later segment, with its length. */
static int fi__count_slots(const fi__script *script) {
    bool has_sequences = false;
    for (int i = 0; i < script->step_count; i++)
        has_sequences |=
            script->steps[i].loop || strstr(script->steps[i].node->op_type, "Sequence");
    return fi__random_slot(script) + 1 + 2 * (script->names->count - script->names->first_input) +
           (has_sequences ? FI__SEQUENCE_SLOTS : 0);
}

const fi__script *fi__script_create(fi__job *job, fi__arena *arena, const onnx_model *model) {
    const char *outer_subject = job->subject;
    fi__flat_model flat = fi__flatten(job, arena, model);
    fi__tensor_names extras = fi__add_extra_outputs(job, arena, &flat, &model->graph);
    fi__script *script = flat.script;
    fi__match_operators(job, flat.names, flat.steps, script->step_count);
    fi__note_uses_as_sizes(flat.names, flat.steps, script->step_count);
    fi__assign_row_rules(job, flat.names, flat.steps, script->step_count);
    fi__describe_interface(job, arena, &model->graph, &flat, &extras);
    job->subject = outer_subject;
    script->partitions = fi__assign_partitions(job, arena, script);
    script->first_spill_slot = fi__count_slots(script);
    script->slot_count = script->first_spill_slot + flat.names->count - flat.names->first_input;
    return script;
}

const char *fi__step_subject(const fi__script *script, int step) {
    return script->steps[step].subject;
}

const char *fi__node_list(fi__job *job, const fi__script *script, const fi__ints *nodes) {
    const int most = 6;
    fi__text list = FI__ZERO;
    for (int i = 0; i < FI__MIN(nodes->count, most); i++) {
        const char *name = script->nodes[nodes->items[i]].name;
        if (i) fi__append_bytes(job, &list, ", ", 2);
        fi__append_bytes(job, &list, name, strlen(name));
    }
    if (nodes->count > most) fi__append(job, &list, " and %d more", nodes->count - most);
    FI__EACH (char, c, list)
        if ((unsigned char)*c < ' ') *c = '?';
    return nodes->count ? list.items : "";
}
