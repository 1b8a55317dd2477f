/* Linked into the command line, this adds a family in the domain "test.contrib" whose names ONNX
   has too. Each row multiplies by its variant, so that a result shows which row made it. */
#include "import/operators/operator.h"

static fi__value multiply(fi__graph *g, const fi__onnx_call *call) {
    return fi__times(g, call->in[0], call->variant);
}

static const fi__operator contrib_rows[] = {
    {"Relu", multiply, 30, 3, 1, 1, 1, 0, ""},
    {"Relu", multiply, 10, 1, 1, 1, 1, 0, "flavour:int"},
    {"Relu", multiply, 50, 50, 1, 1, 1, 0, ""},
    {"Attention", multiply, 20, 2, 1, 1, 1, 0, ""},
    {"Twice", multiply, 2, 1, 1, 1, 1, 0, ""},
};
FI__DEFINE_FAMILY(contrib_operators, contrib_rows)

const fi__family *__real_fi__operator_family(int number);

const fi__family *__wrap_fi__operator_family(int number) {
    static const fi__family contrib = {contrib_operators, "test.contrib"};
    return number ? __real_fi__operator_family(number - 1) : &contrib;
}
