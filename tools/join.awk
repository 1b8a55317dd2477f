# Prints fastinfer.h. Usage: awk -f tools/join.awk src/FOLDER/FILE.c...
# Each project header is inlined where it is first included.

BEGIN {
    print "/* Generated from src/ by `make`. Edit those files, not this one. */"
    while ((getline line < "src/api.h") > 0) print line
    print ""
    print "#if defined(FASTINFER_IMPLEMENTATION) && !defined(FI__IMPLEMENTED)"
    print "#define FI__IMPLEMENTED"
    print "#define FI__LIB static"
    print "#define ONNX_MINI_IMPLEMENTATION"
    print "#include \"onnx_mini.h\""
    print "#include \"fastinfer_kernels.cuh\""
    included["api.h"] = included["onnx_mini.h"] = included["fastinfer_kernels.cuh"] = 1
    for (i = 1; i < ARGC; i++) inline(ARGV[i])
    print "#endif"
}

function inline(path,    line, number, status, quoted) {
    print "#line 1 \"" path "\""
    while ((status = getline line < path) > 0) {
        number++
        if (line !~ /^#include "/) {
            print line
            continue
        }
        split(line, quoted, "\"")
        if (included[quoted[2]]++) {
            print ""
        } else {
            inline("src/" quoted[2])
            print "#line " (number + 1) " \"" path "\""
        }
    }
    if (status < 0) {
        print "cannot read " path > "/dev/stderr"
        exit 1
    }
    close(path)
}
