/* A reader of JSON files. */
#ifndef JSON_H
#define JSON_H

#include "cli.h"

typedef enum json_kind { JSON_WORD, JSON_NUMBER, JSON_STRING, JSON_ARRAY, JSON_OBJECT } json_kind;

typedef struct json {
    json_kind kind; /* a word is true, false or null */
    int line;
    const char *key; /* in an object */
    const char *text;
    double number;
    const struct json *first, *next; /* its own first item, and the next of its parent's */
} json;

const json *read_json(const char *path);                      /* fails with the line of a fault */
const json *json_member(const json *object, const char *key); /* or NULL */

#endif
