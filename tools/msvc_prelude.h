/* Comes first when clang checks the code in its mode for Microsoft's compiler. With the system's
   headers in, which are MinGW-w64's, it forbids what clang would accept and Microsoft would not. */
#include <_mingw.h>
#define __MINGW_IMPORT extern

#include <assert.h>
#include <ctype.h>
#include <direct.h>
#include <errno.h>
#include <float.h>
#include <inttypes.h>
#include <io.h>
#include <limits.h>
#include <locale.h>
#include <math.h>
#include <process.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#undef __GNUC__
#undef __clang__
#undef strcasecmp
#undef strncasecmp
#pragma GCC poison __attribute__ __typeof__ __thread __int128 __asm__ __extension__ ssize_t
#pragma GCC poison __builtin_add_overflow __builtin_mul_overflow __builtin_expect __builtin_clz
#pragma GCC poison __builtin_clzll __builtin_ctz __builtin_ctzll __builtin_popcount
#pragma GCC poison __builtin_popcountll __atomic_load_n __atomic_store_n __atomic_fetch_add
#pragma GCC poison strcasecmp strncasecmp strndup strtok_r
