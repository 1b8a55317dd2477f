#include "cli.h"

#include <ctype.h>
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

static bool is_control(character c) { return c.code < 0x20 || (c.code >= 0x7f && c.code < 0xa0); }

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
    return is_control(c) ? sprintf(out, "\\x%02x", (unsigned)c.code) : spell_as_is(out, c);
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

const char *terminal_text(const char *text) { return respell(text, spell_for_terminal); }
const char *json_string(const char *text) {
    return format("\"%s\"", respell(text, spell_for_json));
}
const char *file_stem(const char *text) { return respell(text, spell_for_file); }
