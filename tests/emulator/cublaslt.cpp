// The stand-in for cuBLASLt: D = epilogue(alpha op(A) op(B) + beta C), column-major and batched.
#include "device.h"

#include <algorithm>
#include <array>
#include <climits>
#include <cstring>
#include <numeric>
#include <set>

FI__CUBLASLT_FUNCTIONS(DECLARE)
extern "C" fi__cublasLtGetVersion cublasLtGetVersion;

using namespace emulator;

namespace {

enum { BLAS_NOT_INITIALIZED = 1, BLAS_INVALID = 7, BLAS_FAILED = 13, BLAS_UNSUPPORTED = 15 };
enum { A, B, C, D };

// The second of the two algorithms is faster on deep products, and uses a workspace.
constexpr size_t SPLIT_WORKSPACE_BYTES = 4096;

bool is_fp8(int type) { return type == FI__CUDA_R_8F_E4M3 || type == FI__CUDA_R_8F_E5M2; }

size_t size_of(int type) {
    if (type == FI__CUDA_R_8I || is_fp8(type)) return 1;
    if (type == FI__CUDA_R_32I) return 4;
    if (type == FI__CUDA_R_16F || type == FI__CUDA_R_16BF) return 2;
    return type == FI__CUDA_R_32F ? 4 : type == FI__CUDA_R_64F ? 8 : 0;
}

// The alignment of an address or a stride, as far as a vector load cares.
uint8_t alignment_of(uint64_t bytes) { return std::gcd(bytes, uint64_t(16)); }

struct Operation {
    int compute_type, scale_type;
    int transpose_a = 0, transpose_b = 0;
    int epilogue = FI__CUBLASLT_EPILOGUE_DEFAULT;
    const void *bias = nullptr;

    bool has(int step) const { return epilogue & step; }
};

struct Layout {
    int type;
    int64_t rows, columns, leading;
    int batch_count = 1;
    int64_t batch_stride = 0;

    int64_t offset(int64_t batch, int64_t row, int64_t column) const {
        return batch * batch_stride + row + column * leading;
    }
    size_t bytes() const {
        return (offset(batch_count - 1, rows - 1, columns - 1) + 1) * size_of(type);
    }
    uint8_t stride_alignment() const {
        return alignment_of((leading | (batch_count > 1 ? batch_stride : 0)) * size_of(type));
    }
};

struct Preference {
    uint64_t workspace_bytes = 0;
    uint32_t reduction_schemes = ~0u;
    std::array<uint32_t, 4> alignments = {256, 256, 256, 256};
};

// A handle is the address of the id of the context that it belongs to.
std::set<unsigned long long> libraries;

bool is_current(void *handle) {
    auto own = libraries.find(*static_cast<unsigned long long *>(handle));
    if (own == libraries.end() || &*own != handle) fault("the handle is another cuBLASLt's");
    return *own == context_id(current_device());
}

template <class T> struct Descriptor : Handle {
    T value;
    explicit Descriptor(T value) : Handle("cuBLASLt object"), value(value) {}
};

template <class T> int create(void **handle, T value) {
    *handle = new Descriptor<T>(value);
    return SUCCESS;
}

template <class T> T &value_of(void *handle) { return get<Descriptor<T>>(handle).value; }

template <class T> int assign(T &field, const void *value, size_t size) {
    REQUIRE(size == sizeof field, BLAS_INVALID, "the attribute has another size");
    memcpy(&field, value, size);
    return SUCCESS;
}

// It may be used for other sizes, but not for other types or for data that is less aligned.
struct Algorithm {
    int signature;
    bool split;
    uint8_t bias_alignment;
    std::array<uint8_t, 4> stride_alignments;
    std::array<uint32_t, 4> alignments;
    int64_t columns;
};
static_assert(sizeof(Algorithm) <= sizeof fi__cublasLtMatmulHeuristicResult_t::algorithm);

double load(int type, const void *matrix, int64_t index) {
    if (type == FI__CUDA_R_64F) return static_cast<const double *>(matrix)[index];
    if (type == FI__CUDA_R_32F) return static_cast<const float *>(matrix)[index];
    if (type == FI__CUDA_R_32I) return static_cast<const int32_t *>(matrix)[index];
    if (size_of(type) == 1) {
        Operand fp8 = type == FI__CUDA_R_8F_E4M3 ? Operand::E4M3 : Operand::E5M2;
        return from_byte(is_fp8(type) ? fp8 : Operand::I8,
                         static_cast<const uint8_t *>(matrix)[index]);
    }
    uint16_t bits = static_cast<const uint16_t *>(matrix)[index];
    return type == FI__CUDA_R_16F ? from_f16(bits) : from_bf16(bits);
}

void store(int type, void *matrix, int64_t index, double value) {
    auto narrow = type == FI__CUDA_R_16F ? to_f16 : to_bf16;
    if (type == FI__CUDA_R_64F) static_cast<double *>(matrix)[index] = value;
    else if (type == FI__CUDA_R_32F) static_cast<float *>(matrix)[index] = float(value);
    else if (type == FI__CUDA_R_32I) static_cast<uint32_t *>(matrix)[index] = int64_t(value);
    else static_cast<uint16_t *>(matrix)[index] = narrow(float(value));
}

struct Problem {
    Operation operation;
    std::array<Layout, 4> layouts;
    std::array<const void *, 4> matrices = {};
    double alpha = 1, beta = 0;

    Problem(void *descriptor, void *a, void *b, void *c, void *d)
        : operation(value_of<Operation>(descriptor)), layouts{value_of<Layout>(a),
                                                              value_of<Layout>(b),
                                                              value_of<Layout>(c),
                                                              value_of<Layout>(d)} {}

    int64_t depth() const { return operation.transpose_a ? layouts[A].rows : layouts[A].columns; }

    int signature() const {
        unsigned hash = 1;
        for (int part : {layouts[A].type, layouts[B].type, layouts[D].type, operation.compute_type,
                         operation.transpose_a, operation.transpose_b, operation.epilogue})
            hash = hash * 17 + part;
        return int(hash);
    }

    int check_bytes() const {
        auto [a, b, c, d] = layouts;
        bool is_whole = a.type == FI__CUDA_R_8I;
        int sums = is_whole ? FI__CUDA_R_32I : FI__CUDA_R_32F;
        REQUIRE(is_whole ? b.type == a.type
                         : is_fp8(b.type) && (a.type == FI__CUDA_R_8F_E4M3 || a.type != b.type),
                BLAS_UNSUPPORTED, "the operands' types do not go together");
        REQUIRE(c.type == sums && d.type == sums && operation.scale_type == sums &&
                    operation.compute_type ==
                        (is_whole ? FI__CUBLAS_COMPUTE_32I : FI__CUBLAS_COMPUTE_32F) &&
                    operation.epilogue == FI__CUBLASLT_EPILOGUE_DEFAULT,
                BLAS_UNSUPPORTED, "only the plain sums of 8-bit operands are emulated");
        REQUIRE(operation.transpose_a && !operation.transpose_b, BLAS_UNSUPPORTED,
                "8-bit operands must have their depth contiguous");
        REQUIRE(std::min({a.stride_alignment(), b.stride_alignment(), d.stride_alignment()}) == 16,
                BLAS_UNSUPPORTED, "with 8-bit operands, strides must be aligned");
        return SUCCESS;
    }

    int check_floats() const {
        auto [a, b, c, d] = layouts;
        bool wide = a.type == FI__CUDA_R_64F;
        REQUIRE(a.type == b.type && c.type == d.type, BLAS_UNSUPPORTED, "the types differ");
        REQUIRE(d.type == a.type || (d.type == FI__CUDA_R_32F && !wide), BLAS_UNSUPPORTED,
                "D must have the operands' type, or be float32");
        REQUIRE(wide == (operation.compute_type == FI__CUBLAS_COMPUTE_64F), BLAS_UNSUPPORTED,
                "the compute type does not suit the operands");
        REQUIRE(operation.scale_type == (wide ? FI__CUDA_R_64F : FI__CUDA_R_32F), BLAS_UNSUPPORTED,
                "the scale type does not suit the compute type");
        return SUCCESS;
    }

    int check() const {
        auto [a, b, c, d] = layouts;
        if (int status = size_of(a.type) == 1 ? check_bytes() : check_floats()) return status;
        REQUIRE(operation.epilogue == FI__CUBLASLT_EPILOGUE_DEFAULT ||
                    (operation.epilogue &&
                     !operation.has(~(FI__CUBLASLT_EPILOGUE_RELU | FI__CUBLASLT_EPILOGUE_BIAS))),
                BLAS_INVALID, "the epilogue is not emulated");
        REQUIRE(a.leading >= a.rows && b.leading >= b.rows && d.leading >= d.rows &&
                    (c.leading >= c.rows || c.leading == 0),
                BLAS_INVALID, "a leading dimension is less than the rows");
        for (const Layout &layout : layouts)
            REQUIRE(layout.batch_count == d.batch_count && d.batch_count > 0, BLAS_INVALID,
                    "the batch counts differ");
        if (operation.transpose_a) std::swap(a.rows, a.columns);
        if (operation.transpose_b) std::swap(b.rows, b.columns);
        REQUIRE(a.rows == d.rows && b.columns == d.columns && a.columns == b.rows &&
                    c.rows == d.rows && c.columns == d.columns,
                BLAS_INVALID, "the sizes do not fit together");
        return SUCCESS;
    }

    int check(const Algorithm &algorithm) const {
        REQUIRE(algorithm.signature == signature(), BLAS_UNSUPPORTED,
                "the algorithm is for other types, transposes or epilogues");
        REQUIRE(!setting("EMULATOR_BLAS_IS_FUSSY", 0) || algorithm.columns == layouts[D].columns,
                BLAS_UNSUPPORTED, "the algorithm is for another size");
        for (int i : {A, B, C, D}) {
            REQUIRE(layouts[i].stride_alignment() >= algorithm.stride_alignments[i],
                    BLAS_UNSUPPORTED, "the algorithm is for strides that are more aligned");
            if (uintptr_t(matrices[i]) % algorithm.alignments[i])
                fault("%c is misaligned: %u was declared", 'A' + i, algorithm.alignments[i]);
        }
        if (alignment_of(uintptr_t(operation.bias)) < algorithm.bias_alignment)
            fault("the bias is misaligned: it was more aligned when the algorithm was chosen");
        return SUCCESS;
    }

    void check_memory() const {
        for (int i : {A, B, C, D})
            if ((i != C || beta != 0) && !is_device_memory(matrices[i], layouts[i].bytes()))
                fault("matrix %c overruns device memory", 'A' + i);
        if (operation.has(FI__CUBLASLT_EPILOGUE_BIAS) &&
            !is_device_memory(operation.bias, layouts[D].rows * size_of(layouts[D].type)))
            fault("the bias overruns device memory");
    }

    // One batch of A or B, as `count` lines along the depth.
    std::vector<double> lines(int which, int batch, int64_t count, bool depth_is_rows) const {
        const Layout &layout = layouts[which];
        bool tf32 = operation.compute_type == FI__CUBLAS_COMPUTE_32F_FAST_TF32;
        std::vector<double> values;
        values.reserve(count * depth());
        for (int64_t line = 0; line < count; line++)
            for (int64_t k = 0; k < depth(); k++) {
                int64_t index =
                    depth_is_rows ? layout.offset(batch, k, line) : layout.offset(batch, line, k);
                double value = load(layout.type, matrices[which], index);
                values.push_back(tf32 ? to_tf32(float(value)) : value);
            }
        return values;
    }

    void multiply(int batch) const {
        const Layout &c = layouts[C], &d = layouts[D];
        std::vector<double> left = lines(A, batch, d.rows, operation.transpose_a);
        std::vector<double> right = lines(B, batch, d.columns, !operation.transpose_b);
        for (int64_t column = 0; column < d.columns; column++)
            for (int64_t row = 0; row < d.rows; row++) {
                const double *x = &left[row * depth()], *y = &right[column * depth()];
                double value = alpha * std::transform_reduce(x, x + depth(), y, 0.0);
                if (beta != 0)
                    value += beta * load(c.type, matrices[C], c.offset(batch, row, column));
                if (operation.has(FI__CUBLASLT_EPILOGUE_BIAS))
                    value += load(d.type, operation.bias, row);
                if (operation.has(FI__CUBLASLT_EPILOGUE_RELU) && value < 0) value = 0;
                store(d.type, const_cast<void *>(matrices[D]), d.offset(batch, row, column), value);
            }
    }

    double nanoseconds(bool split) const {
        const Layout &d = layouts[D];
        auto products = double(d.batch_count * d.rows * d.columns * depth());
        return split ? 40e3 + products / 2 : 20e3 + products;
    }
};

} // namespace

size_t cublasLtGetVersion() { return setting("EMULATOR_BLAS_VERSION", 130100); }

int cublasLtCreate(void **handle) {
    Call call(__func__);
    REQUIRE(current_device() >= 0, BLAS_NOT_INITIALIZED, "no context is current");
    REQUIRE(!break_captures(), BLAS_NOT_INITIALIZED, "this thread is capturing");
    const auto &library = *libraries.insert(context_id(current_device())).first;
    *handle = const_cast<unsigned long long *>(&library);
    return SUCCESS;
}

int cublasLtMatmulDescCreate(void **operation, int compute_type, int scale_type) {
    Call call(__func__);
    REQUIRE(compute_type == FI__CUBLAS_COMPUTE_32F || compute_type == FI__CUBLAS_COMPUTE_64F ||
                compute_type == FI__CUBLAS_COMPUTE_32F_FAST_TF32 ||
                compute_type == FI__CUBLAS_COMPUTE_32I,
            BLAS_INVALID, "the compute type is not emulated");
    return create(operation, Operation{compute_type, scale_type});
}

int cublasLtMatmulDescSetAttribute(void *handle, int attribute, const void *value, size_t size) {
    Call call(__func__);
    auto &operation = value_of<Operation>(handle);
    switch (attribute) {
    case FI__CUBLASLT_MATMUL_DESC_TRANSA: return assign(operation.transpose_a, value, size);
    case FI__CUBLASLT_MATMUL_DESC_TRANSB: return assign(operation.transpose_b, value, size);
    case FI__CUBLASLT_MATMUL_DESC_EPILOGUE: return assign(operation.epilogue, value, size);
    case FI__CUBLASLT_MATMUL_DESC_BIAS_POINTER: return assign(operation.bias, value, size);
    default: return refuse(BLAS_INVALID, "the attribute is not emulated");
    }
}

int cublasLtMatmulDescDestroy(void *operation) {
    Call call(__func__);
    return destroy<Descriptor<Operation>>(operation);
}

int cublasLtMatrixLayoutCreate(void **layout, int type, uint64_t rows, uint64_t columns,
                               int64_t leading) {
    Call call(__func__);
    REQUIRE(size_of(type), BLAS_INVALID, "the type is not emulated");
    REQUIRE(rows && columns, BLAS_INVALID, "the matrix is empty");
    return create(layout, Layout{type, int64_t(rows), int64_t(columns), leading});
}

int cublasLtMatrixLayoutSetAttribute(void *handle, int attribute, const void *value, size_t size) {
    Call call(__func__);
    auto &layout = value_of<Layout>(handle);
    switch (attribute) {
    case FI__CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT: return assign(layout.batch_count, value, size);
    case FI__CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET:
        return assign(layout.batch_stride, value, size);
    default: return refuse(BLAS_INVALID, "the attribute is not emulated");
    }
}

int cublasLtMatrixLayoutDestroy(void *layout) {
    Call call(__func__);
    return destroy<Descriptor<Layout>>(layout);
}

int cublasLtMatmulPreferenceCreate(void **preference) {
    Call call(__func__);
    return create(preference, Preference{});
}

int cublasLtMatmulPreferenceSetAttribute(void *handle, int attribute, const void *value,
                                         size_t size) {
    Call call(__func__);
    auto &preference = value_of<Preference>(handle);
    if (attribute == FI__CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES)
        return assign(preference.workspace_bytes, value, size);
    if (attribute == FI__CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK)
        return assign(preference.reduction_schemes, value, size);
    int matrix = attribute - FI__CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES;
    REQUIRE(matrix >= A && matrix <= D, BLAS_INVALID, "the attribute is not emulated");
    return assign(preference.alignments[matrix], value, size);
}

int cublasLtMatmulPreferenceDestroy(void *preference) {
    Call call(__func__);
    return destroy<Descriptor<Preference>>(preference);
}

int cublasLtMatmulAlgoGetHeuristic(void *handle, void *operation, void *a, void *b, void *c,
                                   void *d, void *preferences, int wanted,
                                   fi__cublasLtMatmulHeuristicResult_t *results, int *found) {
    Call call(__func__);
    REQUIRE(is_current(handle), BLAS_NOT_INITIALIZED, "the handle's context is not current");
    const auto &preference = value_of<Preference>(preferences);
    Problem problem(operation, a, b, c, d);
    *found = 0;
    if (int status = problem.check()) return status;
    REQUIRE(wanted > 0, BLAS_INVALID, "no algorithm is wanted");
    Algorithm algorithm = {problem.signature(),
                           false,
                           alignment_of(uintptr_t(problem.operation.bias)),
                           {},
                           preference.alignments,
                           problem.layouts[D].columns};
    for (int i : {A, B, C, D}) {
        REQUIRE(preference.alignments[i] >= size_of(problem.layouts[i].type), BLAS_UNSUPPORTED,
                "a matrix is less aligned than its elements");
        algorithm.stride_alignments[i] = problem.layouts[i].stride_alignment();
    }
    *found = std::min({wanted, preference.workspace_bytes >= SPLIT_WORKSPACE_BYTES ? 2 : 1,
                       int(setting("EMULATOR_BLAS_SUGGESTIONS", 2))});
    for (int i = 0; i < *found; i++) {
        algorithm.split = i == 1;
        results[i] = {{}, algorithm.split ? SPLIT_WORKSPACE_BYTES : 0, SUCCESS, 1, {}};
        memcpy(results[i].algorithm, &algorithm, sizeof algorithm);
    }
    return SUCCESS;
}

int cublasLtMatmul(void *handle, void *operation, const void *alpha, const void *a, void *a_layout,
                   const void *b, void *b_layout, const void *beta, const void *c, void *c_layout,
                   void *d, void *d_layout, const void *chosen, void *workspace,
                   size_t workspace_bytes, void *stream) {
    Call call(__func__);
    REQUIRE(is_current(handle), BLAS_NOT_INITIALIZED, "the handle's context is not current");
    Problem problem(operation, a_layout, b_layout, c_layout, d_layout);
    if (int status = problem.check()) return status;
    problem.matrices = {a, b, c, d};
    problem.alpha = load(problem.operation.scale_type, alpha, 0);
    problem.beta = load(problem.operation.scale_type, beta, 0);
    Algorithm algorithm = {};
    if (chosen) {
        memcpy(&algorithm, chosen, sizeof algorithm);
        if (int status = problem.check(algorithm)) return status;
    }
    static long long launches_left = setting("EMULATOR_BLAS_LAUNCHES", LLONG_MAX);
    REQUIRE(launches_left-- > 0, BLAS_UNSUPPORTED, "EMULATOR_BLAS_LAUNCHES are used up");
    REQUIRE(uintptr_t(workspace) % 256 == 0, BLAS_INVALID, "the workspace is misaligned");
    REQUIRE(!algorithm.split || workspace_bytes >= SPLIT_WORKSPACE_BYTES, BLAS_INVALID,
            "the workspace is too small");
    int status = enqueue(stream, [=] {
        problem.check_memory();
        if (workspace_bytes && !is_device_memory(workspace, workspace_bytes))
            fault("the workspace overruns device memory");
        if (algorithm.split) memset(workspace, POISON, SPLIT_WORKSPACE_BYTES);
        for (int batch = 0; batch < problem.layouts[D].batch_count; batch++)
            problem.multiply(batch);
        return problem.nanoseconds(algorithm.split);
    });
    return status ? BLAS_FAILED : 0;
}
