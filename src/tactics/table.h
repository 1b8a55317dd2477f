/* Every family of tactics. To add one, write its function in a file of its own and give it a row.

   X(family, propose, primitives, features, cost model)
     family      The start of its candidates' names, as profiles print them and rules give them.
     propose     Calls fi__propose for each of its variants that suits a group.
     primitives  The anchors that it can run.
     features    What it needs of the card.
     cost model  Guesses are poor from one model to another, so the tuner times the best of each. */
#ifndef FI__TABLE_H
#define FI__TABLE_H

#define FI__PRODUCTS (1u << FI__CONV | 1u << FI__MATMUL)

/* clang-format off */
#define FI__TACTICS(X) \
    X("direct",          fi__propose_direct,          FI__PRODUCTS,        0,             "loops") \
    X("gemm",            fi__propose_gemm,            FI__PRODUCTS,        0,             "cuBLASLt") \
    X("mma",             fi__propose_mma,             FI__PRODUCTS,        FI__HAS_MMA,   "tiles") \
    X("wgmma",           fi__propose_wgmma,           FI__PRODUCTS,        FI__HAS_WGMMA, "tiles") \
    X("attention.mma",   fi__propose_attention_mma,   1u << FI__ATTENTION, FI__HAS_MMA,   "tiles") \
    X("attention.wgmma", fi__propose_attention_wgmma, 1u << FI__ATTENTION, FI__HAS_WGMMA, "tiles")
/* clang-format on */

#endif
