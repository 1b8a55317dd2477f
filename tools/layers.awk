# Fails if a folder of src/ includes from one that is listed after it.
# Usage: awk -v folders="base graph..." -f tools/layers.awk src/FOLDER/FILE...

BEGIN {
    count = split(folders, names, " ")
    for (i = 1; i <= count; i++) level[names[i]] = i
}

/^#include ".*\// {
    split(FILENAME, own, "/")
    split($0, other, "[\"/]")
    if (!(own[2] in level && other[2] in level && level[other[2]] <= level[own[2]])) {
        print FILENAME ":" FNR ": " own[2] "/ may not include from " other[2] "/"
        failed = 1
    }
}

END { exit failed }
