#include "cli.h"

#include <ctype.h>
#include <math.h>
#include <string.h>

enum { STRAY_BYTE = -1, LONGEST_ESCAPE = 6 };

/* One UTF-8 character, or one byte that begins none. */
typedef struct character {
    const char *bytes;
    int size;
    int code;
} character;

static character first_character(const char *text) {
    static const int smallest_code[] = {0, 0, 0x80, 0x800, 0x10000};
    const character stray = {text, 1, STRAY_BYTE};
    const unsigned char *bytes = (const unsigned char *)text;
    character c = {text, 1, bytes[0]};
    if (c.code < 0x80) return c;
    if (c.code < 0xc0 || c.code >= 0xf8) return stray;

    c.size = c.code < 0xe0 ? 2 : c.code < 0xf0 ? 3 : 4;
    c.code &= 0x7f >> c.size;
    for (int i = 1; i < c.size; i++) {
        if ((bytes[i] & 0xc0) != 0x80) return stray;
        c.code = c.code << 6 | (bytes[i] & 0x3f);
    }
    bool surrogate = c.code >= 0xd800 && c.code < 0xe000;
    return c.code < smallest_code[c.size] || c.code > 0x10ffff || surrogate ? stray : c;
}

static bool is_in(character c, int first, int last) { return c.code >= first && c.code <= last; }

/* With those that break a line or reverse its direction. */
static bool is_control(character c) {
    return c.code < 0x20 || is_in(c, 0x7f, 0x9f) || is_in(c, 0x2028, 0x202e) ||
           is_in(c, 0x2066, 0x2069);
}

/* `spell` writes at most LONGEST_ESCAPE bytes for each one that it reads, and returns how many. */
static const char *respell(const char *text, int (*spell)(char *out, character c)) {
    char *result = (char *)allocate(strlen(text) + 1, LONGEST_ESCAPE), *out = result;
    while (*text) {
        character c = first_character(text);
        out += spell(out, c);
        text += c.size;
    }
    return result;
}

static int spell_as_is(char *out, character c) { return sprintf(out, "%.*s", c.size, c.bytes); }

static int spell_for_terminal(char *out, character c) {
    if (c.code == STRAY_BYTE) return sprintf(out, "\\x%02x", (unsigned char)c.bytes[0]);
    if (!is_control(c)) return spell_as_is(out, c);
    return sprintf(out, c.code > 0xff ? "\\u%04x" : "\\x%02x", (unsigned)c.code);
}

static int spell_for_json(char *out, character c) {
    if (c.code == STRAY_BYTE) return sprintf(out, "\\ufffd");
    if (c.code == '"' || c.code == '\\') return sprintf(out, "\\%c", c.code);
    return is_control(c) ? sprintf(out, "\\u%04x", (unsigned)c.code) : spell_as_is(out, c);
}

static int spell_for_file(char *out, character c) {
    bool plain = c.code > 0 && c.code < 0x80 && (isalnum(c.code) || strchr("._-", c.code));
    return sprintf(out, "%c", plain ? c.code : '_');
}

static int spell_for_shell(char *out, character c) {
    return c.code == '\'' ? sprintf(out, "'\\''") : spell_as_is(out, c);
}

const char *terminal_text(const char *text) { return respell(text, spell_for_terminal); }
const char *json_string(const char *text) {
    return format("\"%s\"", respell(text, spell_for_json));
}
const char *file_stem(const char *text) { return respell(text, spell_for_file); }

const char *shell_word(const char *text) {
    for (const char *at = text; *at; at++)
        if (!isalnum((unsigned char)*at) && !strchr("._-/:,=", *at))
            return format("'%s'", respell(text, spell_for_shell));
    return text;
}

const char *json_number(double number) {
    if (!isfinite(number)) fail("a measured time is not a finite number");
    return format("%.9g", number);
}

/* ---- Measuring ---- */

/* East Asian scripts and emoji take two columns. */
static int character_width(character c) {
    bool is_wide = is_in(c, 0x1100, 0x115f) || is_in(c, 0x2e80, 0xd7a3) ||
                   is_in(c, 0xf900, 0xfaff) || is_in(c, 0xff00, 0xff60) || c.code >= 0x1f300;
    return is_wide ? 2 : 1;
}

int text_width(const char *text) {
    int width = 0;
    for (; *text; text += first_character(text).size)
        width += character_width(first_character(text));
    return width;
}

size_t bytes_within(const char *text, int width) {
    size_t at = 0;
    while (text[at] && (width -= character_width(first_character(text + at))) >= 0)
        at += (size_t)first_character(text + at).size;
    return at;
}

/* ---- Lists and patterns ---- */

const char *counted(int count, const char *one, const char *many) {
    return format("%d %s", count, count == 1 ? one : many);
}

const char *joined(fi_names names, const char *separator) {
    size_t size = 1;
    for (int i = 0; i < names.count; i++) size += strlen(names.items[i]) + strlen(separator);
    char *text = NEW(char, size), *end = text;
    for (int i = 0; i < names.count; i++)
        end += sprintf(end, "%s%s", i ? separator : "", names.items[i]);
    return text;
}

bool matches(const char *pattern, const char *text) {
    const char *after_star = NULL, *star_end = NULL;
    while (*text) {
        if (*pattern == '*') {
            after_star = ++pattern;
            star_end = text;
        } else if (*pattern == *text) {
            pattern++;
            text++;
        } else if (after_star) {
            pattern = after_star;
            text = ++star_end;
        } else {
            return false;
        }
    }
    return !pattern[strspn(pattern, "*")];
}

bool any_matches(fi_names patterns, const char *text) {
    for (int i = 0; i < patterns.count; i++)
        if (matches(patterns.items[i], text)) return true;
    return false;
}
