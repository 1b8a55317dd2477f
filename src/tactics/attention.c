#include "tactics/tactics.h"

void fi__lower_attention(fi__lowering *l, fi__value attention) { (void)l, (void)attention; }
