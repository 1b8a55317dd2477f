/* All that the program asks of the operating system. os_posix.c and os_windows.c each supply it.
   Paths are UTF-8, and a call that fails sets errno. */
#ifndef OS_H
#define OS_H

#include <stdbool.h>
#include <stdio.h>

#ifdef _WIN32
#define ON_SYSTEM(posix, windows) windows
#else
#define ON_SYSTEM(posix, windows) posix
#endif
#define SEPARATORS ON_SYSTEM("/", "/\\")

/* Makes the arguments and the terminal UTF-8, until the program ends. */
char **start_program(int *argc, char **argv);

bool shows_status(void);    /* standard error is a terminal that can erase a line */
int terminal_columns(void); /* of standard output, or 0 */

FILE *open_file(const char *path, const char *mode);
size_t file_size(FILE *file); /* 0 where it is not known, as for a pipe */
bool file_exists(const char *path);
bool is_writable(const char *path);
bool are_one_file(const char *a, const char *b); /* and it exists */
bool make_folder(const char *path);              /* or it is there already */
bool list_folder(const char *folder, void (*take)(void *data, const char *name), void *data);

double seconds_now(void);

/* The program's one lock. */
void lock_program(void);
void unlock_program(void);

typedef struct os_thread os_thread;
os_thread *start_thread(void (*work)(void *data), void *data); /* NULL if it fails */
void join_thread(os_thread *thread);

#endif
