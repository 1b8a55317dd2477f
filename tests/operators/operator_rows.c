/* Prints each operator's rows: the domain ("*" for any), name, first opset and attributes. */
#include "import/operators/operator.h"

#include <stdio.h>

int main(void) {
    const fi__family *family;
    for (int number = 0, count; (family = fi__operator_family(number)); number++)
        for (const fi__operator *row = family->rows(&count); count--; row++)
            printf("%s,%s,%d,%s\n", family->domain == FI__ANY_DOMAIN ? "*" : family->domain,
                   row->name, row->since, row->attributes);
    return 0;
}
