/* The options' rules, which force or ban tactics. */
#include "tactics/tactics.h"

#include "import/listing.h"

/* Variants depend on the problem and the GPU, so only the family can be checked at load: by as many
   parts of the name as it has. */
static bool fi__may_name_family(fi__job *job, const char *prefix, const char *family) {
    const char *whole = fi__format(job, "%s.", family), *end = prefix;
    for (const char *dot = strchr(whole, '.'); dot && *end; dot = strchr(dot + 1, '.')) {
        end += strcspn(end, ".");
        end += *end == '.';
    }
    return *prefix == '*' ||
           fi__matches(whole, fi__format(job, "%.*s*", (int)(end - prefix), prefix));
}

static void fi__check_tactic_name(fi__job *job, const char *prefix) {
#define FI__FAMILY_NAME(family, ...) family,
    static const char *const families[] = {FI__TACTICS(FI__FAMILY_NAME)};
    fi__text list = FI__ZERO;
    for (int i = 0; i < FI__COUNT(families); i++) {
        if (fi__may_name_family(job, prefix, families[i])) return;
        fi__append(job, &list, "%s%s", i ? ", " : "", families[i]);
    }
    fi__fail(job, FI_ERROR_ARGUMENT, "no tactic is called \"%.80s\": the families are %s", prefix,
             list.items);
}

void fi__check_tactic_rules(fi__job *job, const fi__script *script) {
    for (int i = 0; i < job->options->tactic_rule_count; i++) {
        const fi_tactic_rule *rule = &job->options->tactic_rules[i];
        fi_names nodes = {&rule->node, rule->node != NULL};
        fi__nodes_matching(job, script, nodes, "given a tactic");
        fi__check_tactic_name(job, rule->tactic);
    }
}

fi__ints fi__rules_for(fi__lowering *l, const fi__group *group) {
    const fi_options *options = l->job->options;
    fi__ints rules = FI__ZERO;
    if (!options->tactic_rule_count) return rules;
    fi__ints nodes = fi__list_nodes(l->job, l->script, group->origin, &l->node_lists);
    for (int i = options->tactic_rule_count - 1; i >= 0; i--) {
        const char *pattern = options->tactic_rules[i].node;
        bool applies = !pattern;
        FI__EACH (int, node, nodes) applies = applies || fi__names_node(l->script, pattern, *node);
        if (applies) FI__PUSH(l->job, rules, i);
    }
    return rules;
}

void fi__apply_rule(fi__lowering *l, const fi_tactic_rule *rule, fi__choices *choices) {
    /* One tactic's whole name may be the start of another's. */
    bool is_whole = fi__candidate_named(choices, rule->tactic) != NULL;
    const char *pattern = fi__format(l->job, is_whole ? "%s" : "%s*", rule->tactic);
    int kept = 0;
    FI__EACH (fi__candidate, candidate, choices->candidates)
        if (fi__matches(candidate->name, pattern) != rule->is_banned)
            choices->candidates.items[kept++] = *candidate;
    if (!kept && rule->node)
        fi__log(l->job, "\"%s\" cannot run %s the tactic %s", rule->node,
                rule->is_banned ? "without" : "with", rule->tactic);
    if (!kept || kept == choices->candidates.count) return;
    choices->candidates.count = kept;
    choices->is_forced |= !rule->is_banned;
    choices->bucket = fi__mix_string(fi__mix(choices->bucket, rule->is_banned), rule->tactic);
}
