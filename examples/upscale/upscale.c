/* Enlarges pictures with the bundled network, or with an export of Real-ESRGAN. It needs stb_image
   and libexif (Debian's libstb-dev and libexif-dev). From the repository's root:

       nvcc -I. -DFASTINFER_IMPLEMENTATION examples/upscale/upscale.c -lstb -lexif -o upscale
       ./upscale photo.jpg logo.png
*/
#define _POSIX_C_SOURCE 200809L
#include "fastinfer.h"

#include <errno.h>
#include <getopt.h>
#include <libexif/exif-data.h>
#include <stb/stb_image.h>
#include <stb/stb_image_write.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <time.h>

static const char usage[] =
    "usage: upscale [OPTION]... PICTURE...\n"
    "Writes NAME-upscaled.png or .jpg beside each picture, and never replaces a file.\n"
    "  --model=FILE  float NCHW RGB in 0..1, in and out (default examples/upscale/model.onnx)\n"
    "  --fp16        compute in float16\n"
    "  --noTuning    start sooner, and run slower\n"
    "  --cpu         use the slow CPU reference\n"
    "  -h, --help    print this\n";

enum { RGB = 3, LARGEST_TILE = 1024, TILE_MARGIN = 16, JPEG_QUALITY = 95 };
/* JPEG's sides have 16 bits, and stb counts bytes in an int. */
enum { LONGEST_SIDE = 65535, MOST_BYTES = 900000000 };

typedef struct picture {
    int width, height, channels; /* grey, grey and alpha, RGB or RGBA */
    uint8_t *bytes;
} picture;

/* What the model sees in one run: the colours of a rectangle, or one of its channels as grey. */
typedef struct tile {
    int left, top, width, height;
    int channel;
    bool is_grey;
} tile;

/* The work on one picture. A function that returns false has set `problem`. */
typedef struct job {
    fi_context *context;
    const fi_tensor_info *input;
    picture small, large;
    double model_ms;
    fi_error error;
    const char *problem;
} job;

static bool fail(job *j, const char *problem) {
    j->problem = problem;
    return false;
}

static int min(int a, int b) { return a < b ? a : b; }

static double now_ms(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1e3 + now.tv_nsec / 1e6;
}

/* ---- Tiles: they bound the memory, and suit exports of one fixed size ---- */

static uint8_t *pixel(picture p, int x, int y) {
    return p.bytes + ((size_t)y * p.width + x) * p.channels;
}

/* A network guesses badly near an edge, so tiles overlap and these pixels are dropped. */
static int margin(int side) { return min(TILE_MARGIN, side / 4); }

/* The last tile ends where the picture does. After it comes `total`. */
static int next_start(int start, int side, int total) {
    return start + side >= total ? total : min(start + side - 2 * margin(side), total - side);
}

/* Where the tile is larger than the picture, the picture's edge repeats. */
static void cut(picture whole, tile t, uint8_t *rgb) {
    for (int y = t.top; y < t.top + t.height; y++)
        for (int x = t.left; x < t.left + t.width; x++) {
            const uint8_t *from = pixel(whole, min(x, whole.width - 1), min(y, whole.height - 1));
            for (int c = 0; c < RGB; c++) *rgb++ = from[t.is_grey ? t.channel : c];
        }
}

/* Leaves out the left and top margins. Later tiles cover the other two. */
static void paste(picture whole, tile t, picture rgb, int scale) {
    int left = t.left * scale, top = t.top * scale;
    int width = min(rgb.width, whole.width - left), height = min(rgb.height, whole.height - top);
    for (int y = top ? margin(t.height) * scale : 0; y < height; y++)
        for (int x = left ? margin(t.width) * scale : 0; x < width; x++) {
            const uint8_t *from = pixel(rgb, x, y);
            uint8_t *to = pixel(whole, left + x, top + y);
            if (t.is_grey) to[t.channel] = (from[0] + from[1] + from[2] + 1) / RGB;
            else memcpy(to, from, RGB);
        }
}

/* ---- Running the model ---- */

static bool allocate_large(job *j, int64_t scale) {
    int64_t width = j->small.width * scale, height = j->small.height * scale;
    int channels = j->small.channels;
    if (width > LONGEST_SIDE || height > LONGEST_SIDE || width * height * channels > MOST_BYTES)
        return fail(j, "the result would be too large to write");
    j->large = (picture){width, height, channels, malloc(width * height * channels)};
    return j->large.bytes || fail(j, "out of memory");
}

static bool enlarge_tile(job *j, tile t) {
    fi_tensor in = {.type = FI_U8, .rank = 4, .shape = {1, t.height, t.width, RGB}}, out = {0};
    in.data = malloc(fi_tensor_bytes(&in));
    if (!in.data) return fail(j, "out of memory");
    cut(j->small, t, in.data);
    double start_ms = now_ms();
    fi_status status = fi_run(j->context, &in, 1, &out, 1, &j->error);
    j->model_ms += now_ms() - start_ms;
    free(in.data);
    if (status != FI_OK) return fail(j, j->error.message);

    int64_t scale = out.shape[1] / t.height;
    const int64_t expected[] = {1, t.height * scale, t.width * scale, RGB};
    if (out.type != FI_U8 || out.rank != 4 || scale < 1 ||
        memcmp(out.shape, expected, sizeof expected) != 0)
        return fail(j, "the model's output is not an RGB picture a whole number of times larger");
    if (!j->large.bytes && !allocate_large(j, scale)) return false;
    paste(j->large, t, (picture){out.shape[2], out.shape[1], RGB, out.data}, scale);
    return true;
}

static int tile_side(int64_t declared, int total, int multiple) {
    return declared > 0 ? declared
                        : min((total + multiple - 1) / multiple * multiple, LARGEST_TILE);
}

/* The sides of tiles are multiples of `multiple`, unless the model fixes them. */
static bool enlarge(job *j, int multiple) {
    picture p = j->small;
    tile t = {.width = tile_side(j->input->shape[2], p.width, multiple),
              .height = tile_side(j->input->shape[1], p.height, multiple)};
    for (t.channel = 0; t.channel < p.channels; t.channel += t.is_grey ? 1 : RGB) {
        t.is_grey = p.channels - t.channel < RGB;
        for (t.top = 0; t.top < p.height; t.top = next_start(t.top, t.height, p.height))
            for (t.left = 0; t.left < p.width; t.left = next_start(t.left, t.width, p.width))
                if (!enlarge_tile(j, t)) return false;
    }
    return true;
}

/* ---- Orientation: a camera stores pixels as its sensor lay, and notes how to show them ---- */

/* EXIF's code. 1 is upright. */
static int orientation_of(const char *path) {
    ExifData *exif = exif_data_new_from_file(path);
    if (!exif) return 1;
    const ExifEntry *entry = exif_content_get_entry(exif->ifd[EXIF_IFD_0], EXIF_TAG_ORIENTATION);
    bool is_sound = entry && entry->format == EXIF_FORMAT_SHORT && entry->size >= sizeof(ExifShort);
    int code = is_sound ? exif_get_short(entry->data, exif_data_get_byte_order(exif)) : 1;
    exif_data_unref(exif);
    return code >= 1 && code <= 8 ? code : 1;
}

/* Replaces the stored pixels with upright ones. */
static bool turn(job *j, int orientation) {
    static const struct {
        bool mirrors_x, mirrors_y, transposes; /* in that order */
    } steps[] = {[1] = {0, 0, 0}, [2] = {1, 0, 0}, [3] = {1, 1, 0}, [4] = {0, 1, 0},
                 [5] = {0, 0, 1}, [6] = {0, 1, 1}, [7] = {1, 1, 1}, [8] = {1, 0, 1}};
    picture from = j->small;
    bool transposes = steps[orientation].transposes;
    picture to = {transposes ? from.height : from.width, transposes ? from.width : from.height,
                  from.channels, malloc((size_t)from.width * from.height * from.channels)};
    if (!to.bytes) return fail(j, "out of memory");
    for (int y = 0; y < from.height; y++)
        for (int x = 0; x < from.width; x++) {
            int across = steps[orientation].mirrors_x ? from.width - 1 - x : x;
            int down = steps[orientation].mirrors_y ? from.height - 1 - y : y;
            memcpy(transposes ? pixel(to, down, across) : pixel(to, across, down),
                   pixel(from, x, y), from.channels);
        }
    free(from.bytes);
    j->small = to;
    return true;
}

/* ---- Files ---- */

static bool read_small(job *j, const char *path) {
    FILE *file = fopen(path, "rb");
    if (!file) return fail(j, strerror(errno));
    picture *p = &j->small;
    p->bytes = stbi_load_from_file(file, &p->width, &p->height, &p->channels, 0);
    fclose(file);
    if (!p->bytes || !p->width || !p->height)
        return fail(j, "damaged, or not a PNG or JPEG picture");
    int orientation = orientation_of(path);
    return orientation == 1 || turn(j, orientation);
}

static void append(void *file, void *bytes, int size) { fwrite(bytes, 1, size, file); }

static bool write_large(job *j, const char *path, bool is_jpeg) {
    /* With "x" no file is replaced, and so no input is, by whatever name or link it was given. */
    FILE *file = fopen(path, "wbx");
    if (!file) return fail(j, strerror(errno));
    picture p = j->large;
    bool is_encoded =
        is_jpeg ? stbi_write_jpg_to_func(append, file, p.width, p.height, p.channels, p.bytes,
                                         JPEG_QUALITY)
                : stbi_write_png_to_func(append, file, p.width, p.height, p.channels, p.bytes, 0);
    bool is_written = is_encoded && !ferror(file);
    if (fclose(file) == 0 && is_written) return true;
    fail(j, strerror(errno));
    remove(path);
    return false;
}

static bool upscale(fi_model *model, fi_context *context, const char *path) {
    const char *extension = strrchr(path, '.');
    if (!extension || strchr(extension, '/')) extension = path + strlen(path);
    bool is_jpeg = strcasecmp(extension, ".jpg") == 0 || strcasecmp(extension, ".jpeg") == 0;
    char result[2 * FILENAME_MAX];
    snprintf(result, sizeof result, "%.*s-upscaled.%s", (int)(extension - path), path,
             is_jpeg ? "jpg" : "png");

    job j = {.context = context, .input = fi_input_info(model, 0)};
    double start_ms = now_ms();
    /* Real-ESRGAN's x2 and x1 networks refuse sides that are not multiples of 2 and of 4. */
    bool is_enlarged = read_small(&j, path) && (enlarge(&j, 1) || enlarge(&j, 4));
    bool is_done = is_enlarged && write_large(&j, result, is_jpeg);
    if (is_done)
        printf("%s: %dx%d to %dx%d in %.1f ms, or %.1f ms with reading and writing\n", result,
               j.small.width, j.small.height, j.large.width, j.large.height, j.model_ms,
               now_ms() - start_ms);
    else fprintf(stderr, "%s: %s\n", is_enlarged ? result : path, j.problem);
    free(j.small.bytes); /* stb allocates with malloc */
    free(j.large.bytes);
    return is_done;
}

/* ---- The program ---- */

typedef enum command { ENLARGE, HELP, MISTAKE } command;

/* The pictures follow from `optind` on. */
static command parse_flags(int argc, char **argv, const char **model_path, fi_options *options) {
    static const struct option flags[] = {
        {"model", required_argument, NULL, 'm'}, {"fp16", no_argument, NULL, 'f'},
        {"noTuning", no_argument, NULL, 'n'},    {"cpu", no_argument, NULL, 'c'},
        {"help", no_argument, NULL, 'h'},        {0}};
    for (int flag; (flag = getopt_long(argc, argv, "h", flags, NULL)) != -1;) {
        if (flag == 'm') *model_path = optarg;
        else if (flag == 'f') options->precision = FI_PRECISION_FP16;
        else if (flag == 'n') options->no_tuning = true;
        else if (flag == 'c') options->device = FI_DEVICE_CPU;
        else return flag == 'h' ? HELP : MISTAKE;
    }
    return optind < argc ? ENLARGE : MISTAKE;
}

int main(int argc, char **argv) {
    /* The model's float NCHW tensors are passed as stb holds pictures. The GPU converts them. */
    const fi_pixel_binding as_bytes = {.name = "*"};
    fi_options options = {.pixel_bindings = &as_bytes, .pixel_binding_count = 1};
    const char *model_path = "examples/upscale/model.onnx";
    command asked = parse_flags(argc, argv, &model_path, &options);
    if (asked != ENLARGE) {
        fputs(usage, asked == HELP ? stdout : stderr);
        return asked == HELP ? 0 : 2;
    }

    fi_error error;
    fi_model *model = fi_load_file(model_path, &options, &error);
    fi_context *context = model ? fi_context_create(model, NULL, &error) : NULL;
    bool has_failed = !context;
    if (context)
        for (int i = optind; i < argc; i++) has_failed |= !upscale(model, context, argv[i]);
    else fprintf(stderr, "cannot use %s: %s\n%s", model_path, error.message, usage);
    fi_context_free(context);
    fi_model_free(model);
    return has_failed;
}
