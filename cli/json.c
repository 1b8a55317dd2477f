#include "json.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

enum { DEEPEST_NESTING = 64, REPLACEMENT_CHARACTER = 0xfffd };

typedef struct json_reader {
    const char *path, *next, *end;
    int line;
} json_reader;

static NO_RETURN void fail_json(const json_reader *reader, const char *expected) {
    const char *found = format("\"%.*s\"", (int)bytes_within(reader->next, 12), reader->next);
    if (!*reader->next) found = reader->next == reader->end ? "the end" : "a zero byte";
    fail("%s is not JSON in UTF-8: line %d needs %s, but has %s", reader->path, reader->line,
         expected, found);
}

static bool take(json_reader *reader, const char *token) {
    for (; isspace((unsigned char)*reader->next); reader->next++)
        reader->line += *reader->next == '\n';
    bool found = strncmp(reader->next, token, strlen(token)) == 0;
    if (found) reader->next += strlen(token);
    return found;
}

/* ---- Strings ---- */

static int parse_code_unit(json_reader *reader) {
    enum { DIGITS = 4 };
    for (int i = 0; i < DIGITS; i++)
        if (!isxdigit((unsigned char)reader->next[i])) fail_json(reader, "four hexadecimal digits");
    reader->next += DIGITS;
    return (int)strtol(format("%.*s", DIGITS, reader->next - DIGITS), NULL, 16);
}

/* What follows \u, which may be the first of a pair. */
static int parse_code(json_reader *reader) {
    int code = parse_code_unit(reader);
    if (code >> 10 == 0xd800 >> 10 && strncmp(reader->next, "\\u", 2) == 0) {
        json_reader ahead = *reader;
        ahead.next += 2;
        int low = parse_code_unit(&ahead);
        if (low >> 10 != 0xdc00 >> 10) return REPLACEMENT_CHARACTER;
        *reader = ahead;
        return 0x10000 + ((code & 0x3ff) << 10 | (low & 0x3ff));
    }
    return code && code >> 11 != 0xd800 >> 11 ? code : REPLACEMENT_CHARACTER;
}

static char *put_utf8(char *out, int code) {
    int more = code < 0x80 ? 0 : code < 0x800 ? 1 : code < 0x10000 ? 2 : 3;
    *out++ = (char)(more ? 0xff80 >> more | code >> 6 * more : code);
    while (more--) *out++ = (char)(0x80 | (code >> 6 * more & 0x3f));
    return out;
}

static char *parse_escape(json_reader *reader, char *out) {
    static const char letters[] = "\"\\/bfnrt", meanings[] = "\"\\/\b\f\n\r\t";
    const char *letter = strchr(letters, *reader->next);
    if (!letter && *reader->next != 'u') fail_json(reader, "an escape after its backslash");
    reader->next++;
    return put_utf8(out, letter ? meanings[letter - letters] : parse_code(reader));
}

/* The opening quote has been taken. */
static const char *parse_string(json_reader *reader) {
    const char *end = reader->next;
    while (*end && *end != '"' && *end != '\n') end += *end == '\\' && end[1] ? 2 : 1;
    if (*end != '"') {
        reader->next = end;
        fail_json(reader, "a closing quote");
    }
    char *text = NEW(char, end - reader->next + 1), *out = text;
    while (reader->next < end) {
        char c = *reader->next++;
        if (c == '\\') out = parse_escape(reader, out);
        else *out++ = c;
    }
    reader->next++;
    return text;
}

/* ---- Values ---- */

static json *parse_value(json_reader *reader, int depth);

static const char *parse_key(json_reader *reader) {
    if (!take(reader, "\"")) fail_json(reader, "a key in double quotes");
    const char *key = parse_string(reader);
    if (!take(reader, ":")) fail_json(reader, "a colon");
    return key;
}

static void parse_items(json_reader *reader, json *parent, json_kind kind, int depth) {
    const char *closer = kind == JSON_OBJECT ? "}" : "]";
    const json **link = &parent->first;
    parent->kind = kind;
    if (depth == DEEPEST_NESTING) fail_json(reader, "less nesting");
    if (take(reader, closer)) return;
    do {
        const char *key = kind == JSON_OBJECT ? parse_key(reader) : NULL;
        json *item = parse_value(reader, depth + 1);
        item->key = key;
        *link = item;
        link = &item->next;
    } while (take(reader, ","));
    if (!take(reader, closer)) fail_json(reader, format("a comma or %s", closer));
}

/* It takes nan and inf too, which trtexec writes as the share of a total of 0. */
static void parse_number(json_reader *reader, json *value) {
    char *end;
    value->kind = JSON_NUMBER;
    value->number = strtod(reader->next, &end);
    if (end == reader->next) fail_json(reader, "a value");
    reader->next = end;
}

static json *parse_value(json_reader *reader, int depth) {
    json *value = NEW(json, 1);
    take(reader, "");
    value->line = reader->line;
    if (take(reader, "{")) {
        parse_items(reader, value, JSON_OBJECT, depth);
    } else if (take(reader, "[")) {
        parse_items(reader, value, JSON_ARRAY, depth);
    } else if (take(reader, "\"")) {
        value->kind = JSON_STRING;
        value->text = parse_string(reader);
    } else if (!take(reader, "true") && !take(reader, "false") && !take(reader, "null")) {
        parse_number(reader, value);
    }
    return value;
}

const json *read_json(const char *path) {
    size_t size;
    const char *text = read_file(path, &size);
    json_reader reader = {path, text, text + size, 1};
    take(&reader, "\xef\xbb\xbf"); /* a byte-order mark */
    const json *value = parse_value(&reader, 0);
    take(&reader, "");
    if (reader.next != reader.end) fail_json(&reader, "nothing more");
    return value;
}

const json *json_member(const json *object, const char *key) {
    for (const json *item = object->first; item; item = item->next)
        if (item->key && strcmp(item->key, key) == 0) return item;
    return NULL;
}
