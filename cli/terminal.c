#include "cli.h"

#include <stdarg.h>
#include <string.h>

enum { COLUMN_GAP = 2, FIELD_AT = 13 };

/* ---- Tables ---- */

int rows_to_show(int count, int top) { return top && top < count ? top : count; }

static void add_cell(table *t, const char *text) {
    t->cells = (const char **)with_room_for_one_more(t->cells, t->cell_count, sizeof *t->cells);
    t->cells[t->cell_count++] = terminal_text(text);
}

table new_table(const column *columns, int column_count) {
    table t = {columns, column_count, 0, NULL};
    for (int i = 0; i < column_count; i++) add_cell(&t, columns[i].title);
    return t;
}

void add_row(table *t, ...) {
    va_list cells;
    va_start(cells, t);
    for (int i = 0; i < t->column_count; i++) add_cell(t, va_arg(cells, const char *));
    va_end(cells);
}

/* How readily a column gives up room. Names are what people look for, and numbers stay whole. */
static int slack(column_kind kind, int width) {
    return kind == NUMBER_COLUMN ? 0 : kind == NAME_COLUMN ? width : 2 * width;
}

static int *column_widths(const table *t) {
    int *widths = NEW(int, t->column_count), excess = -COLUMN_GAP - terminal_width();
    for (int i = 0; i < t->cell_count; i++) {
        int *widest = &widths[i % t->column_count], width = text_width(t->cells[i]);
        if (width > *widest) *widest = width;
    }
    for (int i = 0; i < t->column_count; i++) excess += widths[i] + COLUMN_GAP;
    for (; excess > 0; excess--) {
        int loser = 0;
        for (int i = 1; i < t->column_count; i++)
            if (slack(t->columns[i].kind, widths[i]) > slack(t->columns[loser].kind, widths[loser]))
                loser = i;
        if (widths[loser] <= text_width(t->columns[loser].title)) break;
        widths[loser]--;
    }
    return widths;
}

static const char *shortened(const char *text, column_kind kind, int width) {
    int excess = text_width(text) - width;
    if (excess <= 0) return text;
    if (kind != NAME_COLUMN) return format("%.*s..", (int)bytes_within(text, width - 2), text);
    const char *tail = text + bytes_within(text, excess + 1);
    if (text_width(tail) >= width) tail += bytes_within(tail, 2);
    return format("*%s", tail);
}

void print_table(const table *t) {
    const int *widths = column_widths(t);
    int owed = 0; /* spaces, which the end of a line does not need */
    for (int i = 0; i < t->cell_count; i++) {
        int at = i % t->column_count;
        column_kind kind = t->columns[at].kind;
        const char *text = shortened(t->cells[i], kind, widths[at]);
        int padding = widths[at] - text_width(text), before = kind == NUMBER_COLUMN ? padding : 0;
        if (*text) printf("%*s%s", owed + before, "", text);
        owed = (*text ? padding - before : owed + padding) + COLUMN_GAP;
        if (at < t->column_count - 1) continue;
        putchar('\n');
        owed = 0;
    }
    putchar('\n');
}

/* ---- Running text ---- */

/* A word that is wider than a line stays whole, since it may be a name that the reader will copy.
 */
void print_wrapped(const char *lead, int indent, const char *text) {
    int at = printf("%s", lead), room = terminal_width() - indent;
    if (at && at >= indent) {
        putchar('\n');
        at = 0;
    }
    text = terminal_text(text);
    do {
        size_t length = bytes_within(text, room);
        while (length && text[length] && text[length] != ' ') length--;
        if (!length) length = strcspn(text, " ");
        printf("%*s%.*s\n", indent - at, "", (int)length, text);
        text += length + strspn(text + length, " ");
        at = 0;
    } while (*text);
}

void print_field(const char *label, const char *text) { print_wrapped(label, FIELD_AT, text); }

void print_lines(const char *text) {
    while (*text) {
        int length = (int)strcspn(text, "\n");
        puts(terminal_text(format("%.*s", length, text)));
        text += length + (text[length] == '\n');
    }
}
