build/locale_host: tests/locale/host.c $(SANITIZED_LIBRARY)
	$(CC) $(SANITIZED_CFLAGS) -Isrc $^ $(LDLIBS) -o $(DRAFT) && $(PUBLISH)
