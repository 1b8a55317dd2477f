/* From a completed descriptor to CUDA text. */
#include "codegen/kernel_desc.h"

#include "base/grids.h"
#include "base/text.h"

#include <stdarg.h>

typedef struct fi__writer {
    const fi__kernel_desc *d;
    fi__text text;
    int next_field;
} fi__writer;

static const char *fi__register_type(fi_type type) {
    return fi__stored_type(fi__is_half(type) ? FI_F32 : type);
}

/* ---- Text ---- */

static void fi__put_character(fi__writer *w, char c) {
    fi__append_bytes(w->d->program->job, &w->text, &c, 1);
}

static void fi__put_string(fi__writer *w, const char *string) {
    fi__append_string(w->d->program->job, &w->text, string);
}

static void fi__put_int(fi__writer *w, int64_t number) {
    fi__append_integer(w->d->program->job, &w->text, "", number);
}

/* Its variable is a Level, whose rounding waits for its use; see kernels/quantize.cuh. */
static bool fi__is_level(fi__expr e) {
    return e && e->form == FI__COMPUTE && e->op == FI__QUANTIZE;
}

static void fi__put_variable(fi__writer *w, fi__expr e) {
    if (!e || e->form == FI__NAMED) fi__put_string(w, e ? e->name : "true");
    else fi__append(w->d->program->job, &w->text, "v%d%s", e->label, e->varies ? "[l]" : "");
}

static void fi__put_reference(fi__writer *w, fi__expr e) {
    fi__put_variable(w, e);
    if (fi__is_level(e)) fi__put_string(w, ".stored()");
}

/* In `pattern`, @ takes a string, ~ an int, $ an expression and ^ only its variable, and ? is the
   next argument. */
static void fi__put(fi__writer *w, const char *pattern, ...) {
    va_list arguments;
    va_start(arguments, pattern);
    for (; *pattern; pattern++) {
        if (*pattern == '@') fi__put_string(w, va_arg(arguments, const char *));
        else if (*pattern == '~') fi__put_int(w, va_arg(arguments, int));
        else if (*pattern == '$') fi__put_reference(w, va_arg(arguments, fi__expr));
        else if (*pattern == '^') fi__put_variable(w, va_arg(arguments, fi__expr));
        else if (*pattern == '?') fi__put(w, "a.k~", w->next_field++);
        else fi__put_character(w, *pattern);
    }
    va_end(arguments);
}

static void fi__put_size(fi__writer *w, fi__size size, bool is_fixed) {
    if (is_fixed) fi__put_int(w, fi__pin(size));
    else fi__put(w, "?");
}

/* ---- Expressions ---- */

static const char *fi__cast_pattern(fi_type type, fi_type from) {
    if (fi__is_half(type)) return "widen(narrow<@>($))";
    if (!fi__is_float(from) || fi__is_float(type) || type == FI_BOOL) return "@($)";
    /* Negative numbers wrap. Converting to 64 bits is up to eight times slower. */
    if (type == FI_U64) return "wrapped_u64($)";
    return type == FI_I32 || fi_type_size(type) < 4 ? "@(i32($))" : "@(i64($))";
}

/* `$` is the next operand and `A` all of them, `#` the suffix of float functions, `@` the type, `F`
   that of the first operand, and `G` the grid of whichever of those two is quantized. */
static const char *fi__op_pattern(fi__op op, fi_type type, const fi__expr *operands,
                                  bool is_rough) {
#define FI__OP_PATTERN(name, takes, real, cuda, traits) cuda,
    static const char *const usual[] = {FI__OPS(FI__OP_PATTERN)};
    bool is_float = fi__is_float(type);
    switch (op) {
    case FI__CAST: return fi__cast_pattern(type, operands[0]->type);
    case FI__NOT: return type == FI_BOOL ? "!$" : usual[op];
    case FI__ABS: return is_float ? usual[op] : "magnitude($)";
    case FI__REM: return is_float ? usual[op] : "leftover($, $)";
    case FI__EXP: return is_rough ? "__expf($)" : usual[op];
    case FI__TANH: return is_rough ? "rough_tanh($)" : usual[op];
    case FI__ERF: return is_rough ? "rough_erf($)" : usual[op];
    case FI__QUANTIZE: return is_rough ? "rough_quantize<G>(A)" : usual[op];
    case FI__DIV:
        if (!is_rough) return is_float ? usual[op] : "quotient($, $)";
        return operands[1]->form == FI__IMMEDIATE ? "$ * __fdividef(1.0f, $)" : "__fdividef($, $)";
    default: return usual[op];
    }
}

static void fi__put_operands(fi__writer *w, const fi__expr *operands, bool takes_levels) {
    for (int i = 0; i < 3 && operands[i]; i++)
        fi__put(w, takes_levels ? "@^" : "@$", i ? ", " : "", operands[i]);
}

static void fi__put_grid(fi__writer *w, fi_type type) {
    fi__put(w, "grid::@", fi__grid_of(type) ? fi_type_name(type) : "none");
}

static void fi__put_op(fi__writer *w, fi__op op, fi_type type, const fi__expr *operands,
                       bool is_rough) {
    fi_type from = operands[0]->type;
    if (fi__is_half(from) && fi_type_size(type) > 2) from = FI_F32; /* only stored as a half */
    for (const char *c = fi__op_pattern(op, type, operands, is_rough); *c; c++) {
        if (*c == '$') fi__put_reference(w, *operands++);
        else if (*c == 'A') fi__put_operands(w, operands, op == FI__DEQUANTIZE);
        else if (*c == 'G') fi__put_grid(w, op == FI__QUANTIZE ? type : from);
        else if (*c == '#') fi__put_string(w, type == FI_F64 ? "" : "f");
        else if (*c == '@') fi__put_string(w, fi__stored_type(type));
        else if (*c == 'F') fi__put_string(w, fi__stored_type(from));
        else fi__put_character(w, *c);
    }
}

static void fi__put_custom(fi__writer *w, fi__expr e) {
    fi__put(w, "[](");
    for (int i = 0; i < 3 && e->operands[i]; i++)
        fi__put(w, "@@ x~", i ? ", " : "", fi__register_type(e->operands[i]->type), i);
    fi__put(w, ") -> @ { @ }(", fi__register_type(e->type), e->name);
    fi__put_operands(w, e->operands, false);
    fi__put(w, ")");
}

static void fi__put_sum(fi__writer *w, fi__expr sum) {
    for (int i = 0; i < sum->index.count; i++) {
        const fi__term *term = &sum->index.terms[i];
        bool is_negated = fi__surely_is(term->factor, -1);
        fi__put(w, is_negated ? "@-$" : "@$", i ? " + " : "", term->atom);
        if (is_negated || fi__surely_is(term->factor, 1)) continue;
        fi__put(w, " * ");
        fi__put_size(w, term->factor, fi__is_built_in(w->d->program, term->factor));
    }
    if (!fi__surely_is(sum->index.offset, 0)) fi__put(w, sum->index.count ? " + ?" : "?");
    else if (!sum->index.count) fi__put(w, "0");
}

static void fi__put_quotient(fi__writer *w, fi__expr e) {
    bool is_plain = e->is_fixed || w->d->program->is_wide;
    fi__put(w, is_plain ? "$ / " : "divide($, ", e->operands[0]);
    fi__put_size(w, e->number, e->is_fixed);
    if (!is_plain) fi__put(w, ")");
}

static void fi__put_access(fi__writer *w, fi__expr e) {
    const char *type = fi__stored_type(e->type);
    bool is_store = e->form == FI__STORE, is_constant = fi__is_filled_once(e->memref->buffer);
    /* ptxas moves a load of constants to after the wait, and a prologue has no time for that. */
    is_constant &= w->d->program != w->d->prologue || e->phase != FI__BEFORE_WAIT;
    if (is_store && w->d->store_op != FI__REPLACE)
        fi__put(w, "update<@, Update::@>(", type, fi__describe_op(w->d->store_op)->name);
    else
        fi__put(w, "@@<@@>(", is_store ? "store" : "load",
                !e->is_vector                  ? ""
                : fi__is_level(e->operands[2]) ? "_levels"
                                               : "_lanes",
                type, is_constant && !is_store ? ", CONSTANT" : "");
    fi__expr tail = fi__tail_of(w->d->program, e);
    fi__put(w, fi__is_in_shared(e) ? "shared + ?, $, $" : "?, $, $", e->operands[0],
            e->operands[1]);
    if (e->is_vector) fi__put(w, tail ? ", $" : ", LANES", tail);
    else if (tail) fi__put(w, " && l < $", tail);
    if (is_store) fi__put(w, e->is_vector ? ", [&](int l) { return ^; }" : ", $", e->operands[2]);
    fi__put(w, ")");
}

static bool fi__joins_extremes(fi__expr e) { return e->form == FI__STORE && e->op == FI__MAX; }

static void fi__put_joining(fi__writer *w, fi__expr e) {
    fi__expr tail = fi__tail_of(w->d->program, e);
    fi__put(w, "extremes.join($, $", e->operands[2], e->operands[1]);
    fi__put(w, tail ? " && l < $)" : ")", tail);
}

static void fi__put_value(fi__writer *w, fi__expr e) {
    w->next_field = e->first_field;
    switch (e->form) {
    case FI__SUM: fi__put_sum(w, e); break;
    case FI__QUOTIENT: fi__put_quotient(w, e); break;
    case FI__REMAINDER:
        fi__put(w, "$ - $ * ", e->operands[0], e->operands[1]);
        fi__put_size(w, e->number, e->is_fixed);
        break;
    case FI__INSIDE: fi__put(w, "inside($, ?)", e->operands[0]); break;
    case FI__POSITION: fi__put(w, "position($, ?)", e->operands[0]); break;
    case FI__IMMEDIATE: fi__put(w, "?"); break;
    case FI__TOTAL: fi__put(w, e->varies ? "total~[l]" : "total~[0]", e->label); break;
    case FI__COMPUTE:
        if (e->op == FI__CUSTOM) fi__put_custom(w, e);
        else if (fi__surely_is(e->number, FI__ROUGH_PLUS_ONE))
            fi__put(w, "rough_@_plus_one($)", e->op == FI__ERF ? "erf" : "tanh", e->operands[0]);
        else fi__put_op(w, e->op, e->type, e->operands, fi__surely_is(e->number, FI__ROUGH));
        break;
    default: (fi__joins_extremes(e) ? fi__put_joining : fi__put_access)(w, e); break;
    }
}

static bool fi__is_total_of(fi__expr e, fi__phase loop) {
    return e->label && e->form == FI__TOTAL && fi__surely_is(e->number, loop);
}

static void fi__start_total(fi__writer *w, fi__expr total) {
    const char *type = fi__register_type(total->type);
    fi__expression x = FI__ZERO, y = FI__ZERO;
    x.name = "x", y.name = "y";
    const fi__expr pair[] = {&x, &y, NULL};
    fi__put(w, "    const auto join~ = [](@ x, @ y) -> @ { return ", total->label, type, type,
            type);
    fi__put_op(w, total->op, total->type, pair, false);
    fi__put(w, "; };\n    @ total~[LANES]; EACH_LANE(l) total~[l] = $;\n", type, total->label,
            total->label, total->operands[!fi__is_total_of(total, 0)]);
}

static void fi__put_statement(fi__writer *w, fi__expr e, const char *indent) {
    if (fi__is_total_of(e, 0)) fi__start_total(w, e);
    if (e->form == FI__TOTAL && !e->operands[2] && !w->d->is_unrolled)
        fi__put(w, "    team.combine(total~, join~);\n", e->label, e->label);
    bool by_lane = e->varies && !e->is_vector;
    const char *type = fi__register_type(e->type);
    if (fi__is_level(e))
        type = fi__format(w->d->program->job, "Level<grid::%s>", fi_type_name(e->type));
    if (e->form == FI__STORE) fi__put(w, by_lane ? "@EACH_LANE(l) " : "@", indent);
    else if (by_lane) fi__put(w, "@@ v~[LANES]; EACH_LANE(l) ^ = ", indent, type, e->label, e);
    else fi__put(w, "@const @ v~ = ", indent, e->is_vector ? "auto" : type, e->label);
    fi__put_value(w, e);
    fi__put(w, ";\n");
}

static void fi__put_phase(fi__writer *w, fi__phase phase, const char *indent, bool takes_fetched) {
    FI__EACH (fi__expr, e, w->d->program->expressions) {
        bool is_held_back = (*e)->form == FI__STORE && w->d->skeleton != FI__REDUCE_SKELETON;
        fi__phase own = is_held_back ? (fi__phase)FI__AFTER_ANCHOR : (*e)->phase;
        if (!(*e)->label || own != phase || (*e)->form == FI__NAMED) continue;
        if (takes_fetched && fi__is_fetched(*e))
            fi__put(w, "@const auto v~ = fetched.v~;\n", indent, (*e)->label, (*e)->label);
        else fi__put_statement(w, *e, indent);
    }
}

/* ---- Kernels ---- */

static fi__expr fi__first_joining(const fi__program *p) {
    FI__EACH (fi__expr, e, p->expressions)
        if (fi__joins_extremes(*e)) return *e;
    return NULL;
}

/* The end of a function that whole warps come to. */
static void fi__close_function(fi__writer *w) {
    fi__expr joining = fi__first_joining(w->d->program);
    if (joining) fi__put(w, "    extremes.publish(a.k~);\n", joining->first_field);
    fi__put(w, "}\n");
}

/* These kernels take little room, so the next may as well set itself up beside them, by
   programmatic dependent launch. */
static void fi__open_kernel(fi__writer *w) {
    fi__put(
        w,
        "extern \"C\" __global__ __launch_bounds__(~) void @(const __grid_constant__ Arguments @) {\n"
        "    admit_later_kernel();\n",
        FI__MAX(w->d->most_threads, FI__BLOCK_THREADS), w->d->name,
        w->d->reads_table ? "given" : "a");
    if (w->d->reads_table) fi__put(w, "    const Arguments a = resolved(given);\n");
    if (fi__first_joining(w->d->program)) fi__put(w, "    Extremes extremes;\n");
}

/* The total of a map or an epilogue, if it has one. Its loop runs only where `is_allowed` holds. */
static void fi__put_fallback(fi__writer *w, const char *is_allowed) {
    const fi__program *p = w->d->program;
    FI__EACH (fi__expr, each, p->expressions) {
        fi__expr e = *each;
        if (!e->label || e->form != FI__TOTAL) continue;
        fi__put(w, "    @ total~[LANES]; EACH_LANE(l) total~[l] = $;\n", fi__register_type(e->type),
                e->label, e->label, e->operands[2]);
        fi__put(w,
                p->tail ? "    const Index real_lanes = $;\n"
                        : "    const Index real_lanes = LANES;\n",
                p->tail);
        fi__put(
            w,
            "    if (@ && has_nan(total~, real_lanes)) {\n"
            "        EACH_LANE(l) total~[l] = 0;\n"
            "#pragma unroll 1\n"
            "        for (Index step = 0; step < a.steps && !is_all_nan(total~, real_lanes); step++) {\n",
            is_allowed, e->label, e->label, e->label);
        fi__put_phase(w, FI__IN_LOOP, "            ", false);
        fi__put(w, "            EACH_LANE(l) total~[l] += $;\n        }\n    }\n", e->label,
                e->operands[0]);
    }
}

static void fi__put_map(fi__writer *w) {
    if (w->d->store_op != FI__REPLACE) fi__put(w, "#include \"update.cuh\"\n\n");
    fi__open_kernel(w);
    fi__put(w,
            "    const Index item = Index(blockIdx.x) * ~ + threadIdx.x;\n"
            "    await_earlier_kernels();\n"
            "    if (item < a.items) {\n",
            FI__BLOCK_THREADS);
    fi__put_phase(w, FI__BEFORE_ANCHOR, "    ", false);
    fi__put_fallback(w, "true");
    fi__put_phase(w, FI__AFTER_ANCHOR, "    ", false);
    fi__put(w, "    }\n");
    fi__close_function(w);
}

static void fi__put_loop(fi__writer *w, fi__phase loop) {
    const fi__kernel_desc *d = w->d;
    bool has_work = false;
    FI__EACH (fi__expr, e, d->program->expressions) {
        if (fi__is_total_of(*e, loop)) fi__start_total(w, *e);
        has_work |= fi__is_total_of(*e, loop) || ((*e)->label && (*e)->phase == loop);
    }
    if (!has_work) return;
    if (d->is_unrolled)
        fi__put(w, "    UNROLL for (int step = 0; step < ~; step++) {\n", (int)fi__pin(d->steps));
    else
        fi__put(w, "#pragma unroll 4\n"
                   "    for (Index step = team.member; step < a.steps; step += team.size) {\n");
    fi__put_phase(w, loop, "        ", false);
    FI__EACH (fi__expr, e, d->program->expressions)
        if (fi__is_total_of(*e, loop))
            fi__put(w, "        EACH_LANE(l) total~[l] = join~(total~[l], $);\n", (*e)->label,
                    (*e)->label, (*e)->label, (*e)->operands[0]);
    fi__put(w, "    }\n");
}

/* What a team does, to the end of the function. */
static void fi__put_teamwork(fi__writer *w) {
    fi__phase last = 0;
    FI__EACH (fi__expr, e, w->d->program->expressions) last = FI__MAX(last, (*e)->phase);
    fi__put_phase(w, FI__BEFORE_WAIT, "    ", false);
    fi__put(w, "    await_earlier_kernels();\n");
    for (fi__phase phase = 0; phase <= last; phase++) {
        if (phase % 2) fi__put_loop(w, phase);
        else fi__put_phase(w, phase, "    ", false);
    }
    fi__close_function(w);
}

static void fi__put_reduce(fi__writer *w) {
    fi__open_kernel(w);
    fi__put(w, "    const Team<@> team(a.items);\n",
            w->d->lanes_are_summed ? "ALONG_ROWS" : "ALONG_COLUMNS");
    fi__put_teamwork(w);
}

static void fi__put_prologue(fi__writer *w) {
    const fi__kernel_desc *whole = w->d, rows = fi__prologue_desc(whole);
    w->d = &rows;
    fi__put(w, "DEVICE void prologue(const Arguments &a, Team<ALONG_ROWS> team, char *shared) {\n");
    fi__put_teamwork(w);
    fi__put(w, "\n");
    w->d = whole;
}

/* That of the anchor's results, which a kernel names `total`. */
static const char *fi__total_type(const fi__program *p) {
    FI__EACH (fi__expr, e, p->expressions)
        if ((*e)->form == FI__NAMED && fi__equal_strings((*e)->name, "total[l]"))
            return fi__register_type((*e)->type);
    return "float";
}

/* Loads are apart from the rest, so that the kernel can start them early. */
static void fi__put_fetch(fi__writer *w) {
    const fi__program *p = w->d->program;
    fi__put(w, "struct Fetched {\n");
    FI__EACH (fi__expr, e, p->expressions)
        if ((*e)->label && fi__is_fetched(*e))
            fi__put(w, "    Packed<@> v~;\n", fi__stored_type((*e)->type), (*e)->label);
    fi__put(w, "};\n\nDEVICE void fetch(const Arguments &a, Place at, Fetched &fetched) {\n");
    if (fi__fetched_registers(p, 1)) fi__put_phase(w, FI__BEFORE_ANCHOR, "    ", false);
    FI__EACH (fi__expr, e, p->expressions)
        if ((*e)->label && fi__is_fetched(*e))
            fi__put(w, "    fetched.v~ = v~;\n", (*e)->label, (*e)->label);
    fi__put(w, "}\n\n");
}

static void fi__put_operand(fi__writer *w) {
    fi__put_fetch(w);
    fi__put(w, "DEVICE void compute(const Arguments &a, Place at, const Fetched &fetched, "
               "float *operand) {\n");
    fi__put_phase(w, FI__BEFORE_ANCHOR, "    ", true);
    fi__put_phase(w, FI__AFTER_ANCHOR, "    ", true);
    fi__put(w, "    EACH_LANE(l) operand[l] = $;\n}\n\n", w->d->operand);
}

static void fi__put_epilogue(fi__writer *w) {
    const fi__program *p = w->d->program;
    fi__put_fetch(w);
    fi__put(w,
            "template <bool RECOMPUTES>\n"
            "DEVICE void finish(const Arguments &a, Place at, const Fetched &fetched, "
            "const @ *total, Extremes &extremes@) {\n",
            fi__total_type(p), w->d->operand ? ", float *operand = nullptr" : "");
    fi__put_phase(w, FI__BEFORE_ANCHOR, "    ", true);
    fi__put_fallback(w, "RECOMPUTES");
    fi__put_phase(w, FI__AFTER_ANCHOR, "    ", true);
    if (w->d->operand) fi__put(w, "    EACH_LANE(l) operand[l] = $;\n", w->d->operand);
    fi__put(w, "}\n\nDEVICE void publish(const Arguments &a, const Extremes &extremes) {\n");
    fi__close_function(w);
    fi__put(w, "\n#include \"@.cuh\"\n", w->d->name);
}

static void fi__put_field(fi__writer *w, const fi__field *field) {
    if (field->name) fi__put(w, "@@", field->prefix ? field->prefix : "", field->name);
    else fi__put(w, "k~", (int)(field - w->d->fields.items));
}

static void fi__put_resolution(fi__writer *w) {
    int entry = 0;
    fi__put(w, "DEVICE Arguments resolved(Arguments a) {\n    if (!a.table) return a;\n");
    FI__EACH (fi__field, field, w->d->fields) {
        if (!fi__is_varying(field)) continue;
        fi__put(w, "    add_entry(a.");
        fi__put_field(w, field);
        fi__put(w, ", a.table[~]);\n", entry++);
    }
    fi__put(w, "    return a;\n}\n\n");
}

static bool fi__quantizes(const fi__program *p) {
    for (int i = 0; p && i < p->expressions.count; i++) {
        fi__expr e = p->expressions.items[i];
        if (e->label && e->form == FI__COMPUTE &&
            (e->op == FI__QUANTIZE || e->op == FI__DEQUANTIZE))
            return true;
    }
    return false;
}

/* Programs hold 8-bit floats as bytes, but the tensor cores must be told which they are. */
static const char *fi__defined_type(fi_type type) {
    return type == FI_F8_E4M3FN ? "e4m3" : type == FI_F8_E5M2 ? "e5m2" : fi__stored_type(type);
}

static void fi__put_declarations(fi__writer *w) {
    const fi__kernel_desc *d = w->d;
    fi__put(w, "#include \"ptx.cuh\"\n\ntypedef @ Index;\nconstexpr int LANES = ~;\n",
            d->program->is_wide ? "i64" : "int", d->program->lanes);
    FI__EACH (fi__setting, setting, d->settings) {
        if (setting->type)
            fi__put(w, "typedef @ @;\n", fi__defined_type(setting->type), setting->name);
        else
            fi__put(w, setting->is_macro ? "#define @ ~\n" : "constexpr int @ = ~;\n",
                    setting->name, (int)setting->value);
    }
    bool quantizes = fi__quantizes(d->program) || fi__quantizes(d->prologue);
    fi__put(w, "\n#include \"@.cuh\"\n\nstruct Arguments {\n", quantizes ? "quantize" : "common");
    FI__EACH (fi__field, field, d->fields) {
        fi__put(w, "    @ ", field->type);
        fi__put_field(w, field);
        fi__put(w, field->count ? "[~];\n" : ";\n", field->count);
    }
    fi__put(w, "};\n\n");
    if (d->reads_table) fi__put_resolution(w);
}

const char *fi__kernel_symbol(const fi__kernel_desc *d) {
    enum { MOST_OPS = 4 };
    fi__job *job = d->program->job;
    fi__text symbol = FI__ZERO;
    bool is_named[FI__OP_COUNT] = {false};
    int named = 0;
    fi__append(job, &symbol, "%s", d->name);
    FI__EACH (fi__expr, each, d->program->expressions) {
        fi__expr e = *each;
        bool loops = e->form == FI__TOTAL || e->phase == FI__IN_LOOP;
        /* Outside a reduction, a loop only replaces a NaN. */
        if (loops && d->skeleton != FI__REDUCE_SKELETON) continue;
        bool is_arithmetic = e->form == FI__COMPUTE || e->form == FI__TOTAL;
        if (!e->label || !is_arithmetic || !fi__is_float(e->type) || is_named[e->op]) continue;
        is_named[e->op] = true;
        if (named++ < MOST_OPS) fi__append(job, &symbol, "_%s", fi__describe_op(e->op)->name);
    }
    FI__EACH (char, c, symbol)
        if (*c >= 'A' && *c <= 'Z') *c += 'a' - 'A'; /* tolower would follow the host's locale */
    return fi__format(job, "%s_%08x", symbol.items,
                      (unsigned)fi__mix_string(0, fi__kernel_text(d, "")));
}

const char *fi__kernel_text(const fi__kernel_desc *d, const char *symbol) {
    fi__writer w = FI__ZERO;
    w.d = d;
    fi__put(&w, "#define @ @\n", d->name, symbol);
    fi__put_declarations(&w);
    if (d->prologue) fi__put_prologue(&w);
    if (d->skeleton == FI__OPERAND_SKELETON) fi__put_operand(&w);
    if (d->skeleton == FI__MAP_SKELETON) fi__put_map(&w);
    else if (d->skeleton == FI__REDUCE_SKELETON) fi__put_reduce(&w);
    else if (d->skeleton == FI__EPILOGUE_SKELETON) fi__put_epilogue(&w);
    else fi__put(&w, "#include \"@.cuh\"\n", d->name);
    return w.text.items;
}
