/* Prints each row of the operator table: its name, its first opset and its attributes. */
#include "import/operators/operator.h"

#include <stdio.h>

int main(void) {
    const fi__operator *rows;
    for (int family = 0, count; (rows = fi__operator_family(family, &count)); family++)
        for (int i = 0; i < count; i++)
            printf("%s %d %s\n", rows[i].name, rows[i].since, rows[i].attributes);
    return 0;
}
