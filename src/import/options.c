/* What the options ask of named nodes and tensors. */
#include "import/script.h"

#include "base/text.h"

bool fi__names_node(const fi__script *script, const char *pattern, int node) {
    for (; node >= 0; node = script->nodes[node].parent)
        if (fi__matches(script->nodes[node].name, pattern)) return true;
    return false;
}

bool *fi__nodes_matching(fi__job *job, const fi__script *script, fi_names patterns,
                         const char *purpose) {
    bool *is_chosen = FI__NEW(job, bool, script->node_count);
    for (int i = 0; i < patterns.count; i++) {
        bool is_found = false;
        for (int node = 0; node < script->node_count; node++)
            if (fi__names_node(script, patterns.items[i], node)) is_found = is_chosen[node] = true;
        if (!is_found)
            fi__fail(job, FI_ERROR_ARGUMENT, "no node is called \"%.300s\", so it cannot be %s",
                     patterns.items[i], purpose);
    }
    return is_chosen;
}

const int *fi__assign_partitions(fi__job *job, fi__arena *arena, const fi__script *script) {
    const fi_options *options = job->options;
    const bool *is_unfused =
        fi__nodes_matching(job, script, options->unfused_nodes, "left unfused");
    const bool *is_exact = fi__nodes_matching(job, script, options->fp32_nodes, "kept in float32");
    int *partitions = FI__KEEP(job, arena, int, script->node_count);
    for (int node = 0; node < script->node_count; node++)
        partitions[node] =
            (is_unfused[node] ? 2 * (node + 1) : 0) + is_exact[node] * FI__EXACT_PARTITION;
    return partitions;
}

static FI__NO_RETURN void fi__refuse_output(fi__job *job, const fi__script *script,
                                            const char *pattern) {
    const char *reason = "no tensor is called that";
    for (const fi_node_info *node = script->nodes; node < script->nodes + script->node_count;
         node++)
        for (int i = 0; i < node->outputs.count; i++)
            if (*node->outputs.items[i] && fi__matches(node->outputs.items[i], pattern))
                reason = strchr(pattern, '*')
                             ? "all that it matches is unused, or inside a loop, branch or function"
                             : "it lies inside a loop, a branch or a function";
    fi__fail(job, FI_ERROR_ARGUMENT, "\"%.300s\" cannot be an output: %s", pattern, reason);
}

/* A wildcard leaves out what the model does not compute, which it may be unable to. */
static bool fi__is_asked_for(const fi__flat_model *flat, const fi__tensor_name *tensor,
                             const char *pattern) {
    const fi__name *name = &flat->names->all[tensor->number];
    return fi__equal_strings(tensor->text, pattern) ||
           (name->producer >= 0 && name->last_use >= 0 && fi__matches(tensor->text, pattern));
}

fi__tensor_names fi__add_extra_outputs(fi__job *job, fi__arena *arena, fi__flat_model *flat,
                                       const onnx_graph *graph) {
    fi_names patterns = job->options->extra_outputs;
    fi__tensor_names extras = FI__ZERO;
    if (!patterns.count) return extras;
    fi__table taken = FI__ZERO;
    fi__ints outputs = FI__ZERO;
    for (int i = 0; i < graph->output_count; i++) {
        fi__table_put(job, &job->scratch, &taken, fi__mix_string(0, graph->outputs[i].name), flat);
        FI__PUSH_IN(job, arena, outputs, flat->names->outputs[i]);
    }
    bool *is_found = FI__NEW(job, bool, patterns.count);
    FI__EACH (fi__tensor_name, tensor, flat->tensors) {
        bool is_wanted = false;
        for (int i = 0; i < patterns.count; i++)
            if (fi__is_asked_for(flat, tensor, patterns.items[i])) is_wanted = is_found[i] = true;
        fi__key key = fi__mix_string(0, tensor->text);
        if (!is_wanted || fi__table_get(&taken, key)) continue;
        fi__table_put(job, &job->scratch, &taken, key, flat);
        FI__PUSH(job, extras, *tensor);
        FI__PUSH_IN(job, arena, outputs, tensor->number);
    }
    for (int i = 0; i < patterns.count; i++)
        if (!is_found[i]) fi__refuse_output(job, flat->script, patterns.items[i]);
    flat->names->outputs = outputs.items;
    fi__require_outputs(job, flat, &extras);
    return extras;
}
