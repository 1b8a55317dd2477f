/* The part of ONNX Runtime's binary interface that the provider uses, as of 1.24. Declaring it here
   means that building needs none of its headers; `make test-provider-abi` compares the two. Names
   are ONNX Runtime's, and its enums are ints. */
#ifndef PROVIDER_ABI_H
#define PROVIDER_ABI_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef _WIN32
typedef wchar_t ort_char; /* of paths */
#else
typedef char ort_char;
#endif

enum {
    ORT_API_VERSION = 24,
    ORT_FAIL = 1,
    ORT_INVALID_ARGUMENT = 2,
    ORT_NO_SUCHFILE = 3,
    ORT_NOT_IMPLEMENTED = 9,
    ORT_INVALID_GRAPH = 10,
    ORT_LOGGING_LEVEL_VERBOSE = 0,
    ORT_LOGGING_LEVEL_INFO = 1,
    ORT_LOGGING_LEVEL_WARNING = 2,
    ORT_LOGGING_LEVEL_ERROR = 3,
    ORT_OP_ATTR_INT = 1,
    ORT_OP_ATTR_INTS = 2,
    ORT_OP_ATTR_FLOAT = 3,
    ORT_OP_ATTR_FLOATS = 4,
    ORT_OP_ATTR_STRING = 5,
    ORT_OP_ATTR_STRINGS = 6,
    ORT_OP_ATTR_GRAPH = 7,
    ORT_OP_ATTR_TENSOR = 8,
    ONNX_TYPE_UNKNOWN = 0,
    ONNX_TYPE_TENSOR = 1,
    ONNX_TYPE_SEQUENCE = 2,
    ONNX_TYPE_OPTIONAL = 6,
    OrtDeviceAllocator = 0,
    OrtDeviceMemoryType_DEFAULT = 0,
    OrtMemoryInfoDeviceType_CPU = 0,
    OrtMemoryInfoDeviceType_GPU = 1,
    OrtHardwareDeviceType_CPU = 0,
    OrtHardwareDeviceType_GPU = 1
};

typedef struct OrtApi OrtApi;
typedef struct OrtEpApi OrtEpApi;
typedef struct OrtModelEditorApi OrtModelEditorApi;
typedef struct OrtEpDevice OrtEpDevice;
typedef struct OrtEpGraphSupportInfo OrtEpGraphSupportInfo;
typedef struct OrtExternalInitializerInfo OrtExternalInitializerInfo;
typedef struct OrtGraph OrtGraph;
typedef struct OrtHardwareDevice OrtHardwareDevice;
typedef struct OrtKernelContext OrtKernelContext;
typedef struct OrtKeyValuePairs OrtKeyValuePairs;
typedef struct OrtLogger OrtLogger;
typedef struct OrtMemoryDevice OrtMemoryDevice;
typedef struct OrtMemoryInfo OrtMemoryInfo;
typedef struct OrtNode OrtNode;
typedef struct OrtNodeComputeContext OrtNodeComputeContext;
typedef struct OrtOpAttr OrtOpAttr;
typedef struct OrtRunOptions OrtRunOptions;
typedef struct OrtSequenceTypeInfo OrtSequenceTypeInfo;
typedef struct OrtSessionOptions OrtSessionOptions;
typedef struct OrtStatus OrtStatus;
typedef struct OrtSyncStream OrtSyncStream;
typedef struct OrtTensorTypeAndShapeInfo OrtTensorTypeAndShapeInfo;
typedef struct OrtTypeInfo OrtTypeInfo;
typedef struct OrtValue OrtValue;
typedef struct OrtValueInfo OrtValueInfo;

typedef struct OrtApiBase {
    const OrtApi *(*GetApi)(uint32_t version);
    const char *(*GetVersionString)(void);
} OrtApiBase;

/* ---- What a provider fills in. `unused` stands for functions that it may leave NULL. ---- */

typedef struct OrtAllocator OrtAllocator;
struct OrtAllocator {
    uint32_t version;
    void *(*Alloc)(OrtAllocator *self, size_t bytes);
    void (*Free)(OrtAllocator *self, void *data);
    const OrtMemoryInfo *(*Info)(const OrtAllocator *self);
    void *(*Reserve)(OrtAllocator *self, size_t bytes);
    void *unused[2];
};

typedef struct OrtDataTransferImpl OrtDataTransferImpl;
struct OrtDataTransferImpl {
    uint32_t ort_version_supported;
    void (*Release)(OrtDataTransferImpl *self);
    bool (*CanCopy)(const OrtDataTransferImpl *self, const OrtMemoryDevice *from,
                    const OrtMemoryDevice *to);
    OrtStatus *(*CopyTensors)(OrtDataTransferImpl *self, const OrtValue **from, OrtValue **to,
                              OrtSyncStream **streams, size_t count);
};

typedef struct OrtSyncNotificationImpl OrtSyncNotificationImpl;
struct OrtSyncNotificationImpl {
    uint32_t ort_version_supported;
    void (*Release)(OrtSyncNotificationImpl *self);
    OrtStatus *(*Activate)(OrtSyncNotificationImpl *self);
    OrtStatus *(*WaitOnDevice)(OrtSyncNotificationImpl *self, OrtSyncStream *consumer);
    OrtStatus *(*WaitOnHost)(OrtSyncNotificationImpl *self);
};

typedef struct OrtSyncStreamImpl OrtSyncStreamImpl;
struct OrtSyncStreamImpl {
    uint32_t ort_version_supported;
    void (*Release)(OrtSyncStreamImpl *self);
    void *(*GetHandle)(OrtSyncStreamImpl *self);
    OrtStatus *(*CreateNotification)(OrtSyncStreamImpl *self, OrtSyncNotificationImpl **made);
    OrtStatus *(*Flush)(OrtSyncStreamImpl *self);
    OrtStatus *(*OnSessionRunEnd)(OrtSyncStreamImpl *self);
};

typedef struct OrtNodeFusionOptions OrtNodeFusionOptions;
struct OrtNodeFusionOptions {
    uint32_t ort_version_supported;
    bool drop_constant_initializers;
};

typedef struct OrtNodeComputeInfo OrtNodeComputeInfo;
struct OrtNodeComputeInfo {
    uint32_t ort_version_supported;
    OrtStatus *(*CreateState)(OrtNodeComputeInfo *self, OrtNodeComputeContext *node, void **state);
    OrtStatus *(*Compute)(OrtNodeComputeInfo *self, void *state, OrtKernelContext *kernel);
    void (*ReleaseState)(OrtNodeComputeInfo *self, void *state);
};

typedef struct OrtEp OrtEp;
struct OrtEp {
    uint32_t ort_version_supported;
    const char *(*GetName)(const OrtEp *self);
    OrtStatus *(*GetCapability)(OrtEp *self, const OrtGraph *graph, OrtEpGraphSupportInfo *claims);
    OrtStatus *(*Compile)(OrtEp *self, const OrtGraph **graphs, const OrtNode **fused, size_t count,
                          OrtNodeComputeInfo **made, OrtNode **context_nodes);
    void (*ReleaseNodeComputeInfos)(OrtEp *self, OrtNodeComputeInfo **made, size_t count);
    void *unused[3];
    OrtStatus *(*OnRunStart)(OrtEp *self, const OrtRunOptions *options);
    void *unused_here[2];
    OrtStatus *(*CreateSyncStreamForDevice)(OrtEp *self, const OrtMemoryDevice *device,
                                            OrtSyncStreamImpl **made);
    void *unused_too[3];
};

typedef struct OrtEpFactory OrtEpFactory;
struct OrtEpFactory {
    uint32_t ort_version_supported;
    const char *(*GetName)(const OrtEpFactory *self);
    const char *(*GetVendor)(const OrtEpFactory *self);
    OrtStatus *(*GetSupportedDevices)(OrtEpFactory *self, const OrtHardwareDevice *const *found,
                                      size_t found_count, OrtEpDevice **devices, size_t room,
                                      size_t *count);
    OrtStatus *(*CreateEp)(OrtEpFactory *self, const OrtHardwareDevice *const *hardware,
                           const OrtKeyValuePairs *const *metadata, size_t count,
                           const OrtSessionOptions *options, const OrtLogger *logger, OrtEp **made);
    void (*ReleaseEp)(OrtEpFactory *self, OrtEp *made);
    uint32_t (*GetVendorId)(const OrtEpFactory *self);
    const char *(*GetVersion)(const OrtEpFactory *self);
    void *unused;
    OrtStatus *(*CreateAllocator)(OrtEpFactory *self, const OrtMemoryInfo *info,
                                  const OrtKeyValuePairs *options, OrtAllocator **made);
    void (*ReleaseAllocator)(OrtEpFactory *self, OrtAllocator *made);
    OrtStatus *(*CreateDataTransfer)(OrtEpFactory *self, OrtDataTransferImpl **made);
    bool (*IsStreamAware)(const OrtEpFactory *self);
    OrtStatus *(*CreateSyncStreamForDevice)(OrtEpFactory *self, const OrtMemoryDevice *device,
                                            const OrtKeyValuePairs *options,
                                            OrtSyncStreamImpl **made);
    void *unused_too[4];
};

/* ---- What it calls. OrtApi, OrtEpApi and OrtModelEditorApi are tables of function pointers, and
   each row here is X(position in its table, result, name, parameters). ---- */

/* clang-format off */
#define ORT_FUNCTIONS(X) \
    X(0, OrtStatus *, CreateStatus, (int code, const char *message)) \
    X(2, const char *, GetErrorMessage, (const OrtStatus *status)) \
    X(12, OrtStatus *, CloneSessionOptions, (const OrtSessionOptions *options, \
      OrtSessionOptions **copy)) \
    X(49, OrtStatus *, CreateTensorWithDataAsOrtValue, (const OrtMemoryInfo *info, void *data, \
      size_t bytes, const int64_t *shape, size_t rank, int element, OrtValue **value)) \
    X(51, OrtStatus *, GetTensorMutableData, (OrtValue *value, void **data)) \
    X(55, OrtStatus *, CastTypeInfoToTensorInfo, (const OrtTypeInfo *type, \
      const OrtTensorTypeAndShapeInfo **tensor)) \
    X(56, OrtStatus *, GetOnnxTypeFromTypeInfo, (const OrtTypeInfo *type, int *kind)) \
    X(60, OrtStatus *, GetTensorElementType, (const OrtTensorTypeAndShapeInfo *tensor, \
      int *element)) \
    X(61, OrtStatus *, GetDimensionsCount, (const OrtTensorTypeAndShapeInfo *tensor, \
      size_t *rank)) \
    X(62, OrtStatus *, GetDimensions, (const OrtTensorTypeAndShapeInfo *tensor, int64_t *sizes, \
      size_t rank)) \
    X(63, OrtStatus *, GetSymbolicDimensions, (const OrtTensorTypeAndShapeInfo *tensor, \
      const char **symbols, size_t rank)) \
    X(90, OrtStatus *, KernelContext_GetInput, (const OrtKernelContext *kernel, size_t index, \
      const OrtValue **value)) \
    X(91, OrtStatus *, KernelContext_GetOutput, (OrtKernelContext *kernel, size_t index, \
      const int64_t *shape, size_t rank, OrtValue **value)) \
    X(93, void, ReleaseStatus, (OrtStatus *status)) \
    X(94, void, ReleaseMemoryInfo, (OrtMemoryInfo *info)) \
    X(96, void, ReleaseValue, (OrtValue *value)) \
    X(98, void, ReleaseTypeInfo, (OrtTypeInfo *type)) \
    X(100, void, ReleaseSessionOptions, (OrtSessionOptions *options)) \
    X(104, OrtStatus *, CastTypeInfoToSequenceTypeInfo, (const OrtTypeInfo *type, \
      const OrtSequenceTypeInfo **sequence)) \
    X(107, OrtStatus *, GetSequenceElementType, (const OrtSequenceTypeInfo *sequence, \
      OrtTypeInfo **element)) \
    X(150, OrtStatus *, AddInitializer, (OrtSessionOptions *options, const char *name, \
      const OrtValue *value)) \
    X(193, OrtStatus *, KernelContext_GetGPUComputeStream, (const OrtKernelContext *kernel, \
      void **stream)) \
    X(211, OrtStatus *, CreateOpAttr, (const char *name, const void *data, int count, int kind, \
      OrtOpAttr **attribute)) \
    X(212, void, ReleaseOpAttr, (OrtOpAttr *attribute)) \
    X(247, OrtStatus *, Logger_LogMessage, (const OrtLogger *logger, int level, \
      const char *message, const ort_char *file, int line, const char *function)) \
    X(248, OrtStatus *, Logger_GetLoggingSeverityLevel, (const OrtLogger *logger, int *level)) \
    X(272, OrtStatus *, ReadOpAttr, (const OrtOpAttr *attribute, int kind, void *data, \
      size_t room, size_t *bytes)) \
    X(289, OrtStatus *, GetValueInfoName, (const OrtValueInfo *value, const char **name)) \
    X(290, OrtStatus *, GetValueInfoTypeInfo, (const OrtValueInfo *value, \
      const OrtTypeInfo **type)) \
    X(291, const OrtModelEditorApi *, GetModelEditorApi, (void)) \
    X(295, void, CreateKeyValuePairs, (OrtKeyValuePairs **pairs)) \
    X(296, void, AddKeyValuePair, (OrtKeyValuePairs *pairs, const char *key, const char *value)) \
    X(297, const char *, GetKeyValue, (const OrtKeyValuePairs *pairs, const char *key)) \
    X(298, void, GetKeyValuePairs, (const OrtKeyValuePairs *pairs, const char *const **keys, \
      const char *const **values, size_t *count)) \
    X(300, void, ReleaseKeyValuePairs, (OrtKeyValuePairs *pairs)) \
    X(317, const OrtEpApi *, GetEpApi, (void)) \
    X(318, OrtStatus *, GetTensorSizeInBytes, (const OrtValue *value, size_t *bytes)) \
    X(320, OrtStatus *, CreateMemoryInfo_V2, (const char *name, int device_type, uint32_t vendor, \
      int32_t device, int memory_type, size_t alignment, int allocator_type, \
      OrtMemoryInfo **info)) \
    X(323, OrtStatus *, ValueInfo_GetValueProducer, (const OrtValueInfo *value, \
      const OrtNode **node, size_t *output)) \
    X(326, OrtStatus *, ValueInfo_GetInitializerValue, (const OrtValueInfo *value, \
      const OrtValue **tensor)) \
    X(327, OrtStatus *, ValueInfo_GetExternalInitializerInfo, (const OrtValueInfo *value, \
      OrtExternalInitializerInfo **place)) \
    X(330, OrtStatus *, ValueInfo_IsGraphOutput, (const OrtValueInfo *value, bool *answer)) \
    X(331, OrtStatus *, ValueInfo_IsConstantInitializer, (const OrtValueInfo *value, \
      bool *answer)) \
    X(334, OrtStatus *, Graph_GetModelPath, (const OrtGraph *graph, const ort_char **path)) \
    X(336, OrtStatus *, Graph_GetNumOperatorSets, (const OrtGraph *graph, size_t *count)) \
    X(337, OrtStatus *, Graph_GetOperatorSets, (const OrtGraph *graph, const char **domains, \
      int64_t *versions, size_t count)) \
    X(338, OrtStatus *, Graph_GetNumInputs, (const OrtGraph *graph, size_t *count)) \
    X(339, OrtStatus *, Graph_GetInputs, (const OrtGraph *graph, const OrtValueInfo **values, \
      size_t count)) \
    X(340, OrtStatus *, Graph_GetNumOutputs, (const OrtGraph *graph, size_t *count)) \
    X(341, OrtStatus *, Graph_GetOutputs, (const OrtGraph *graph, const OrtValueInfo **values, \
      size_t count)) \
    X(342, OrtStatus *, Graph_GetNumInitializers, (const OrtGraph *graph, size_t *count)) \
    X(343, OrtStatus *, Graph_GetInitializers, (const OrtGraph *graph, \
      const OrtValueInfo **values, size_t count)) \
    X(344, OrtStatus *, Graph_GetNumNodes, (const OrtGraph *graph, size_t *count)) \
    X(345, OrtStatus *, Graph_GetNodes, (const OrtGraph *graph, const OrtNode **nodes, \
      size_t count)) \
    X(346, OrtStatus *, Graph_GetParentNode, (const OrtGraph *graph, const OrtNode **node)) \
    X(348, OrtStatus *, Node_GetId, (const OrtNode *node, size_t *id)) \
    X(349, OrtStatus *, Node_GetName, (const OrtNode *node, const char **name)) \
    X(350, OrtStatus *, Node_GetOperatorType, (const OrtNode *node, const char **name)) \
    X(351, OrtStatus *, Node_GetDomain, (const OrtNode *node, const char **name)) \
    X(353, OrtStatus *, Node_GetNumInputs, (const OrtNode *node, size_t *count)) \
    X(354, OrtStatus *, Node_GetInputs, (const OrtNode *node, const OrtValueInfo **values, \
      size_t count)) \
    X(355, OrtStatus *, Node_GetNumOutputs, (const OrtNode *node, size_t *count)) \
    X(356, OrtStatus *, Node_GetOutputs, (const OrtNode *node, const OrtValueInfo **values, \
      size_t count)) \
    X(357, OrtStatus *, Node_GetNumImplicitInputs, (const OrtNode *node, size_t *count)) \
    X(358, OrtStatus *, Node_GetImplicitInputs, (const OrtNode *node, const OrtValueInfo **values, \
      size_t count)) \
    X(359, OrtStatus *, Node_GetNumAttributes, (const OrtNode *node, size_t *count)) \
    X(360, OrtStatus *, Node_GetAttributes, (const OrtNode *node, const OrtOpAttr **attributes, \
      size_t count)) \
    X(362, OrtStatus *, OpAttr_GetTensorAttributeAsOrtValue, (const OrtOpAttr *attribute, \
      OrtValue **tensor)) \
    X(363, OrtStatus *, OpAttr_GetType, (const OrtOpAttr *attribute, int *kind)) \
    X(364, OrtStatus *, OpAttr_GetName, (const OrtOpAttr *attribute, const char **name)) \
    X(365, OrtStatus *, Node_GetNumSubgraphs, (const OrtNode *node, size_t *count)) \
    X(366, OrtStatus *, Node_GetSubgraphs, (const OrtNode *node, const OrtGraph **graphs, \
      size_t count, const char **attributes)) \
    X(368, OrtStatus *, Node_GetEpName, (const OrtNode *node, const char **name)) \
    X(369, void, ReleaseExternalInitializerInfo, (OrtExternalInitializerInfo *place)) \
    X(370, const ort_char *, ExternalInitializerInfo_GetFilePath, \
      (const OrtExternalInitializerInfo *place)) \
    X(371, int64_t, ExternalInitializerInfo_GetFileOffset, \
      (const OrtExternalInitializerInfo *place)) \
    X(378, OrtStatus *, GetTensorData, (const OrtValue *value, const void **data)) \
    X(379, OrtStatus *, GetSessionOptionsConfigEntries, (const OrtSessionOptions *options, \
      OrtKeyValuePairs **pairs)) \
    X(384, void *, SyncStream_GetHandle, (OrtSyncStream *stream)) \
    X(390, bool, TensorTypeAndShape_HasShape, (const OrtTensorTypeAndShapeInfo *tensor)) \
    X(414, OrtStatus *, GetTensorElementTypeAndShapeDataReference, (const OrtValue *value, \
      int *element, const int64_t **shape, size_t *rank))

#define ORT_EP_FUNCTIONS(X) \
    X(0, OrtStatus *, CreateEpDevice, (OrtEpFactory *factory, const OrtHardwareDevice *hardware, \
      const OrtKeyValuePairs *metadata, const OrtKeyValuePairs *options, OrtEpDevice **device)) \
    X(2, OrtStatus *, EpGraphSupportInfo_AddNodesToFuse, (OrtEpGraphSupportInfo *claims, \
      const OrtNode *const *nodes, size_t count, const OrtNodeFusionOptions *options)) \
    X(5, OrtStatus *, EpDevice_AddAllocatorInfo, (OrtEpDevice *device, const OrtMemoryInfo *info)) \
    X(6, const OrtMemoryDevice *, MemoryInfo_GetMemoryDevice, (const OrtMemoryInfo *info)) \
    X(7, const OrtMemoryDevice *, Value_GetMemoryDevice, (const OrtValue *value)) \
    X(9, int, MemoryDevice_GetDeviceType, (const OrtMemoryDevice *device)) \
    X(10, int, MemoryDevice_GetMemoryType, (const OrtMemoryDevice *device)) \
    X(11, uint32_t, MemoryDevice_GetVendorId, (const OrtMemoryDevice *device)) \
    X(12, uint32_t, MemoryDevice_GetDeviceId, (const OrtMemoryDevice *device)) \
    X(16, OrtStatus *, CreateHardwareDevice, (int type, uint32_t vendor, uint32_t device, \
      const char *vendor_name, const OrtKeyValuePairs *metadata, OrtHardwareDevice **hardware)) \
    X(17, void, ReleaseHardwareDevice, (OrtHardwareDevice *hardware))

#define ORT_EDITOR_FUNCTIONS(X) \
    X(6, OrtStatus *, CreateNode, (const char *op_type, const char *domain, const char *name, \
      const char *const *inputs, size_t input_count, const char *const *outputs, \
      size_t output_count, OrtOpAttr **attributes, size_t attribute_count, OrtNode **node))
/* clang-format on */

#endif
