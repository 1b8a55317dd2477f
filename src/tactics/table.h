/* Every family of tactics. To add one, write its function in a file of its own and give it a row.

   X(family, propose, primitives, features, cost model, uses BLAS)
     family      The start of its candidates' names, as profiles print them and rules give them.
     propose     Calls fi__propose for each of its variants that suits a group.
     primitives  The anchors that it can run.
     features    What it needs of the card.
     cost model  Guesses are poor from one model to another, so the tuner times the best of each.
     uses BLAS   Its timings hold for only one version of cuBLASLt. */
#ifndef FI__TABLE_H
#define FI__TABLE_H

enum {
    FI__MATMULS = 1 << FI__MATMUL,
    FI__PRODUCTS = 1 << FI__CONV | FI__MATMULS,
    FI__ATTENTIONS = 1 << FI__ATTENTION
};

/* clang-format off */
#define FI__TACTICS(X) \
    X("direct",           fi__propose_direct,       FI__PRODUCTS,   0,             "loops",  false) \
    X("gemm",             fi__propose_gemm,         FI__PRODUCTS,   0,             "BLAS",   true) \
    X("gemv",              fi__propose_gemv,         FI__MATMULS,    0,             "gemv",   false) \
    X("mma",              fi__propose_mma,          FI__PRODUCTS,   0,             "tiles",  false) \
    X("fma",              fi__propose_fma,          FI__PRODUCTS,   0,             "fma",    false) \
    X("wgmma",            fi__propose_wgmma,        FI__PRODUCTS,   FI__HAS_WGMMA, "tiles",  false) \
    X("planes.mma",       fi__propose_planes_mma,   1 << FI__CONV,  0,             "planes", false) \
    X("planes.wgmma",     fi__propose_planes_wgmma, 1 << FI__CONV,  FI__HAS_WGMMA, "planes", false) \
    X("wgmma.moments",    fi__propose_wgmma_moments, 1 << FI__CONV, FI__HAS_WGMMA, "moments", false) \
    X("packed.mma",       fi__propose_packed_mma,   FI__PRODUCTS,   0,             "packed", false) \
    X("packed.wgmma",     fi__propose_packed_wgmma, FI__PRODUCTS,   FI__HAS_WGMMA, "packed", false) \
    X("attention.mma",    fi__propose_flash_mma,    FI__ATTENTIONS, 0,             "tiles",  false) \
    X("attention.fma",    fi__propose_flash_fma,    FI__ATTENTIONS, 0,             "tiles",  false) \
    X("attention.wgmma",  fi__propose_flash_wgmma,  FI__ATTENTIONS, FI__HAS_WGMMA, "tiles",  false) \
    X("attention.decode", fi__propose_flash_decode, FI__ATTENTIONS, 0,             "loops",  false)
/* clang-format on */

#endif
