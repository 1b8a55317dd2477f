#include "import/operators/operator.h"

#define FI__FAMILY_ENTRY(name, domain) {name, domain},

const fi__family *fi__operator_family(int number) {
    static const fi__family families[] = {FI__FAMILIES(FI__FAMILY_ENTRY)};
    return number < FI__COUNT(families) ? &families[number] : NULL;
}
