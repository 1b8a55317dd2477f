/* Where external weights are. A model is untrusted, so it may name no file outside its folder. */
#include "runtime/runtime.h"

static bool fi__lies_in(fi__job *job, const char *real_path, const char *folder) {
    const char *real_folder = fi__real_path(job, folder);
    if (!real_folder || !fi__starts_with(real_path, real_folder)) return false;
    const char *rest = real_path + strlen(real_folder);
    return rest[0] == '/' || rest[-1] == '/'; /* a root ends with its slash */
}

/* A link may lead next to where the model really is, as in Hugging Face's cache, but no further. */
fi__weights_path fi__locate_weights(fi__job *job, const char *model_path, const char *location) {
    const char *folder = job->options->data_dir ? job->options->data_dir
                         : model_path           ? fi__folder_of(job, model_path)
                                                : NULL;
    if (!folder)
        fi__fail(job, FI_ERROR_FILE, "weights are in the file \"%s\": set data_dir to its folder",
                 location);
    const char *path = fi__format(job, "%s/%s", folder, location), *real = fi__real_path(job, path);
    const char *real_model = model_path ? fi__real_path(job, model_path) : NULL;
    if (real && !fi__lies_in(job, real, folder) &&
        !(real_model && fi__lies_in(job, real, fi__folder_of(job, real_model))))
        fi__fail(job, FI_ERROR_FILE, "the weights file \"%s\" leads outside the model's folder",
                 path);
    fi__weights_path found = {path, real ? real : path};
    return found;
}
