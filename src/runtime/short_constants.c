/* Which of a large model's tensors stay in host memory: all but its long, dense ones. */
#include "runtime/runtime.h"

static void fi__fetch_from_graph(fi__job *job, const onnx_graph *graph);

static void fi__fetch_if_short(fi__job *job, const onnx_tensor *tensor) {
    if (tensor->size <= FI__CHUNK_BYTES) fi__page_in(job, tensor->data, tensor->size);
}

static void fi__fetch_sparse(fi__job *job, const onnx_sparse_tensor *sparse) {
    fi__page_in(job, sparse->values.data, sparse->values.size);
    fi__page_in(job, sparse->indices.data, sparse->indices.size);
}

static void fi__fetch_from_attributes(fi__job *job, const onnx_attribute *attributes, int count) {
    for (int at = 0; at < count; at++) {
        const onnx_attribute *attribute = &attributes[at];
        for (int i = 0; i < attribute->count; i++) {
            if (attribute->tensors) fi__fetch_if_short(job, &attribute->tensors[i]);
            if (attribute->sparse_tensors) fi__fetch_sparse(job, &attribute->sparse_tensors[i]);
            if (attribute->graphs) fi__fetch_from_graph(job, &attribute->graphs[i]);
        }
    }
}

static void fi__fetch_from_nodes(fi__job *job, const onnx_node *nodes, int count) {
    for (int i = 0; i < count; i++)
        fi__fetch_from_attributes(job, nodes[i].attributes, nodes[i].attribute_count);
}

static void fi__fetch_from_graph(fi__job *job, const onnx_graph *graph) {
    for (int i = 0; i < graph->initializer_count; i++)
        fi__fetch_if_short(job, &graph->initializers[i]);
    for (int i = 0; i < graph->sparse_initializer_count; i++)
        fi__fetch_sparse(job, &graph->sparse_initializers[i]);
    fi__fetch_from_nodes(job, graph->nodes, graph->node_count);
}

void fi__fetch_short_constants(fi__job *job, const onnx_model *model) {
    fi__fetch_from_graph(job, &model->graph);
    for (int i = 0; i < model->function_count; i++) {
        const onnx_function *function = &model->functions[i];
        fi__fetch_from_nodes(job, function->nodes, function->node_count);
        fi__fetch_from_attributes(job, function->defaults, function->default_count);
    }
}
