# Compiles for Windows with MinGW-w64, and with clang as if it were Microsoft's compiler. Nothing is
# run; tests/platforms/ does that.

MINGW = x86_64-w64-mingw32-gcc
MINGW_CFLAGS = -std=c99 -pedantic -Wall -Wextra -Werror -Ibuild/windows -I.
MINGW_HEADERS = $(dir $(filter %/windows.h,$(shell echo '#include <windows.h>' | $(MINGW) -M -xc -)))
AS_MSVC = clang --target=x86_64-pc-windows-msvc -fgnuc-version=4.2 -isystem $(MINGW_HEADERS) -std=c11 \
	-fsyntax-only -pedantic -Wall -Wgnu -Wvla -Werror -Wno-language-extension-token -Ibuild/windows -I.
PROVIDER := $(wildcard provider/*.c)
WITH_WINDOWS_H = cli/os_windows.c provider/system.c

# A user's file, which must be left free to use names that windows.h takes.
print_user_file = printf '%s\n' '\#define FASTINFER_IMPLEMENTATION' '\#include "fastinfer.h"' \
	'int near, far, ERROR, CreateFile;'
# The library after windows.h, which then checks our declarations and constants.
print_abi_check = printf '%s\n' '\#include <windows.h>' '\#define FASTINFER_IMPLEMENTATION' \
	'\#include "fastinfer.h"' \
	'extern char same_size[sizeof(fi__handle_information) == sizeof(BY_HANDLE_FILE_INFORMATION)];'; \
	sed -n 's/^ *FI__WIN_\([A-Z0-9_]*\) =.*/extern char same_\1[FI__WIN_\1 == \1];/p' \
	src/base/os_windows_abi.h

lint: lint-windows

lint-windows: always
ifeq ($(shell command -v $(MINGW)),)
	@echo "lint-windows: skipped, as there is no $(MINGW)"
else
	@mkdir -p build/windows && $(print_fastinfer.h) > build/windows/fastinfer.h
	@$(print_user_file) > build/windows/user.c
	@{ $(print_abi_check); } > build/windows/abi.c
	$(MINGW) $(MINGW_CFLAGS) build/windows/user.c tests/adoption/vendored.c -o build/windows/main.exe
	$(MINGW) $(MINGW_CFLAGS) -fsyntax-only build/windows/abi.c $(CLI) $(PROVIDER)
	$(AS_MSVC) -include tools/msvc_prelude.h build/windows/user.c $(filter-out $(WITH_WINDOWS_H),$(CLI) $(PROVIDER))
	$(AS_MSVC) $(WITH_WINDOWS_H)
endif
