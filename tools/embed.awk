# Prints fastinfer_kernels.cuh. Usage: awk -f tools/embed.awk src/kernels/NAME.cuh...
# Each line is a string of its own, since C99 promises only 4095 characters in one.

BEGIN {
    print "/* Device source for NVRTC, as text. Generated from src/kernels/ by `make`. */"
    print "#ifndef FI__KERNELS_CUH"
    print "#define FI__KERNELS_CUH"
    for (i = 1; i < ARGC; i++) {
        print "\nstatic const char *const fi__lines_" stem(ARGV[i]) "[] = {"
        while ((getline line < ARGV[i]) > 0) print "\"" escape(line) "\\n\","
        print "0};"
        close(ARGV[i])
    }
    print "\nstatic const struct fi__kernel_file {"
    print "    const char *name;"
    print "    const char *const *lines;"
    print "} fi__kernel_files[] = {"
    for (i = 1; i < ARGC; i++) print "    {\"" stem(ARGV[i]) ".cuh\", fi__lines_" stem(ARGV[i]) "},"
    print "};\n"
    print "#endif"
}

function stem(path) {
    sub(/.*\//, "", path)
    sub(/\.cuh$/, "", path)
    return path
}

# Goes by character because awks disagree about backslashes in gsub. "??" would start a trigraph.
function escape(text,    result, at, character, previous) {
    for (at = 1; at <= length(text); at++) {
        character = substr(text, at, 1)
        if (character == "\\" || character == "\"" || previous character == "??") {
            result = result "\\"
        }
        result = result character
        previous = character
    }
    return result
}
