# `make install`. PREFIX is where the files will be used, and DESTDIR where a package is staged.

PREFIX ?= /usr/local
# zsh and dash leave the ~ in PREFIX=~/.local, and the quotes below would make a folder of it.
given_prefix = $(patsubst ~/%,$(HOME)/%,$(patsubst ~,$(HOME),$(PREFIX)))
prefix = $(if $(filter /%,$(firstword $(given_prefix))),,$(CURDIR)/)$(given_prefix)
staged = $(DESTDIR)$(prefix)

# With this, a program finds the library wherever it was installed. /usr is always searched.
RPATH_FLAG = -Wl,-rpath,"$${libdir}"

.PHONY: install
install: $(HEADERS) build/fastinfer build/libfastinfer.so build/libfastinfer_onnxruntime.so
	install -d "$(staged)/bin" "$(staged)/include" "$(staged)/lib/pkgconfig"
	install -m 755 build/fastinfer "$(staged)/bin"
	install -m 644 $(HEADERS) "$(staged)/include"
	install -m 755 build/libfastinfer.so "$(staged)/lib/$(SONAME)"
	install -m 755 build/libfastinfer_onnxruntime.so "$(staged)/lib"
	ln -sf $(SONAME) "$(staged)/lib/libfastinfer.so"
	printf '%s\n' 'prefix=$(prefix)' 'includedir=$${prefix}/include' 'libdir=$${prefix}/lib' '' \
	    'Name: fastinfer' 'Description: Runs ONNX models on NVIDIA GPUs' 'Version: $(VERSION)' \
	    'Cflags: -I"$${includedir}"' \
	    'Libs: -L"$${libdir}" $(if $(filter-out /usr,$(prefix)),$(RPATH_FLAG)) -lfastinfer' \
	    > "$(staged)/lib/pkgconfig/fastinfer.pc"
	chmod 644 "$(staged)/lib/pkgconfig/fastinfer.pc"
