#include "reference/node.h"

#include <math.h>

/* `inputs` and `sums` hold one unit's gates: the input's share, and that of the hidden state. */
static void fi__update_unit(int64_t gates, const double *inputs, const double *sums, double *hidden,
                            double *memory) {
    if (gates == FI__LSTM_GATES) {
        *memory = fi__logistic(inputs[2] + sums[2]) * *memory +
                  fi__logistic(inputs[0] + sums[0]) * tanh(inputs[3] + sums[3]);
        *hidden = fi__logistic(inputs[1] + sums[1]) * tanh(*memory);
    } else if (gates == FI__GRU_GATES) {
        double fresh = tanh(inputs[2] + fi__logistic(inputs[1] + sums[1]) * sums[2]);
        *hidden = fresh + fi__logistic(inputs[0] + sums[0]) * (*hidden - fresh);
    } else {
        *hidden = tanh(inputs[0] + sums[0]);
    }
}

static double fi__single_at(const void *data, int64_t index) {
    return fi__read_number(FI_F32, data, index).real;
}

static void fi__set_single(void *data, int64_t index, double value) {
    fi__number number = {value};
    fi__write_number(FI_F32, data, index, number);
}

void fi__reference_recurrence(fi__job *job, fi__value node, const void *const *in, void *out) {
    (void)job;
    int64_t steps = fi__actual_dim(node, 0) - 2, directions = fi__actual_dim(node, 2),
            units = fi__actual_dim(node, 3);
    int64_t chains = fi__actual_dim(node, 1) * directions,
            width = fi__actual_dim(node->inputs[0], 3);
    /* The last two rows of the result hold the state meanwhile. */
    int64_t hidden_row = steps * chains * units, memory_row = hidden_row + chains * units;
    memset(out, 0, fi__actual_bytes(node));
    memcpy((float *)out + hidden_row, in[3], fi__actual_bytes(node->inputs[3]));
    for (int64_t chain = 0; chain < chains; chain++) {
        int64_t direction = chain % directions, own = chain * units;
        int64_t length = FI__MIN(fi__read_number(FI_I64, in[4], chain / directions).integer, steps);
        for (int64_t count = 0; count < length; count++) {
            int64_t row =
                (direction || node->as.is_reversed ? length - 1 - count : count) * chains + chain;
            for (int64_t unit = 0; unit < units; unit++) {
                double inputs[FI__LSTM_GATES] = {0}, sums[FI__LSTM_GATES] = {0};
                for (int64_t gate = 0; gate < width / units; gate++) {
                    int64_t column = direction * width + gate * units + unit;
                    inputs[gate] = fi__single_at(in[0], row * width + gate * units + unit);
                    sums[gate] = fi__single_at(in[2], column);
                    for (int64_t k = 0; k < units; k++)
                        sums[gate] += fi__single_at(in[1], column * units + k) *
                                      fi__single_at(out, hidden_row + own + k);
                }
                double hidden = fi__single_at(out, hidden_row + own + unit),
                       memory = fi__single_at(out, memory_row + own + unit);
                fi__update_unit(width / units, inputs, sums, &hidden, &memory);
                fi__set_single(out, row * units + unit, hidden);
                fi__set_single(out, memory_row + own + unit, memory);
            }
            memcpy((float *)out + hidden_row + own, (float *)out + row * units,
                   (size_t)units * sizeof(float));
        }
    }
}
