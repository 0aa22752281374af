// pi2 for C and C++: kernels, pack writing and FFN layers from flash. Each can be used alone.
//
// Rules for every function:
// - Zero a struct before filling it in. Zero is each field's default, and fields will be added.
// - A pointer is valid and aligned for the length that its comment gives, and outputs overlap
//   nothing. NULL gives PI2_ERROR_ARGUMENT unless the comment allows it.
// - Nothing is kept after a call returns, except the contexts of callbacks, mapped storage, and the
//   memory given to a function named *_init, which may have any alignment.
// - A handle may move between threads. Several may use it at once only through const pointers.
// - Callbacks do not throw, jump out, or call the engine that called them.
// - On failure, pi2_last_error() says why, and a handle that was to be made is NULL.
//
// For the library that is built without an operating system, define PI2_NO_OS. It cannot ask the
// processor, so name only a kernel set whose instructions every core has and has enabled.
//
// Generated from the Rust source by the package in header/. Do not edit.

#ifndef PI2_H
#define PI2_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#if !defined(PI2_NO_OS)
#define PI2_HOSTED
#endif

// Choose from the batch and the pack.
#define PI2_PATH_AUTO 0

// Every neuron by GEMM, streaming what is not resident in large reads.
#define PI2_PATH_PREFILL 1

// The selected neurons, reading only those that the cache lacks.
#define PI2_PATH_DECODE 2

// As `cache_bytes` of a configuration: keep no weights in RAM.
#define PI2_CACHE_NONE 1

// max(gate, 0) * up.
#define PI2_RELU 0

// max(gate, 0) * max(up, 0).
#define PI2_DRELU 1

// gate * up where the gate exceeds a threshold, and zero elsewhere.
#define PI2_FAT_RELU 2

// gate * sigmoid(gate) * up.
#define PI2_SILU 3

// GELU in its tanh form.
#define PI2_GELU 4

// GELU by the error function.
#define PI2_GELU_ERF 5

// max(gate, 0) * max(gate, 0) * up.
#define PI2_SQUARED_RELU 6

// g * sigmoid(alpha * g) * (u + 1), where g = min(gate, limit) and u is up clamped to within limit.
#define PI2_CLAMPED_SWIGLU 7

// Add ggml's number for a type, such as 12 for Q4_K, to get the `bits` of rows that are GGUF's own
// bytes. They can be multiplied, dequantised, and be gate and up, but not be accumulated. Only Q5_0
// and Q6_K can be written.
#define PI2_GGUF 256

// The memory that `pi2_kernels_init` needs.
#define PI2_KERNELS_BYTES 128

// From `submit`: there is no room until something has been polled.
#define PI2_QUEUE_FULL 1

// How a call ended. After any failure its handles stay usable, and its outputs mean nothing.
typedef enum pi2_status {
  // It succeeded.
  PI2_OK = 0,
  // An argument is wrong.
  PI2_ERROR_ARGUMENT = 1,
  // There is too little memory. For a budget, the message names the least that works.
  PI2_ERROR_MEMORY = 2,
  // A file or device failed, or timed out.
  PI2_ERROR_IO = 3,
  // The pack is damaged, or is not one that this version runs.
  PI2_ERROR_PACK = 4,
  // This processor, system or build cannot do what was asked.
  PI2_ERROR_UNSUPPORTED = 5,
  // A bug in the library. Free the handles involved, and please report the message.
  PI2_ERROR_PANIC = 6,
} pi2_status;

#if defined(PI2_HOSTED)
// One quantised FFN: a layer's, or one expert's.
typedef struct pi2_bank pi2_bank;
#endif

#if defined(PI2_HOSTED)
// A pack being written.
typedef struct pi2_builder pi2_builder;
#endif

#if defined(PI2_HOSTED)
// Changes an engine's memory and threads, but never its results. Unlike other handles, any
// threads may use it at once, also during a call of the engine. It does nothing once that is freed.
typedef struct pi2_control pi2_control;
#endif

// Runs the FFN layers of a pack, or of other files in place. Once it is open, calls that succeed do not allocate.
typedef struct pi2_engine pi2_engine;

// Activations quantised to eight bits, which any number of products can share.
typedef struct pi2_input pi2_input;

// The kernels for one instruction set.
typedef struct pi2_kernels pi2_kernels;

// The shape of a quantised row.
typedef struct pi2_row_format {
  // 4 or 8 for the values of GGUF's Q4_0 or Q8_0, 2 for a predictor, or PI2_GGUF plus a type.
  uint32_t bits;
  // Weights in a row, a multiple of 32 and of the type's block.
  size_t width;
} pi2_row_format;

// The shape of an FFN's neurons.
typedef struct pi2_ffn_format {
  // The shape of each row, unless `gate_bits` or `down_bits` is set. Its width is the model's.
  struct pi2_row_format row;
  // PI2_RELU or one of its siblings.
  uint32_t activation;
  // For PI2_FAT_RELU.
  float threshold;
  // Whether there is a gate. Without one, the activation applies to the up projection.
  bool gated;
  // Whether gate or up has a bias. The down projection's is the caller's to add.
  bool biased;
  // The bits of the gate's rows, or zero for those of `row`.
  uint32_t gate_bits;
  // The bits of the down projection's rows, or zero for those of `row`: 2, 4 or 8 either way.
  uint32_t down_bits;
  // For PI2_CLAMPED_SWIGLU, or zero for gpt-oss's 1.702.
  float alpha;
  // For PI2_CLAMPED_SWIGLU, or zero for gpt-oss's 7.
  float limit;
} pi2_ffn_format;

#if defined(PI2_HOSTED)
// One FFN's weights, as checkpoints store them.
typedef struct pi2_weights {
  // How they are to be stored.
  struct pi2_ffn_format format;
  // How many neurons there are.
  size_t neurons;
  // `neurons` rows of `width` values, or NULL if not gated.
  const float *gate;
  // `neurons` rows of `width` values.
  const float *up;
  // `width` rows of `neurons` values.
  const float *down;
  // `neurons` values, or NULL.
  const float *gate_bias;
  // `neurons` values, or NULL.
  const float *up_bias;
} pi2_weights;
#endif

#if defined(PI2_HOSTED)
// Sample inputs of one FFN, and what to make of them.
typedef struct pi2_calibration {
  // `tokens` rows of the FFN's width.
  const float *inputs;
  // At least 32. A few thousand are best.
  size_t tokens;
  // As many rows, if the predictor is to read something other than the FFN's input, or NULL.
  const float *predictor_inputs;
  // The share of neurons that each token is to skip, below 1. Zero skips only what a ReLU makes zero.
  float sparsity;
  // The share of a ReLU's firing neurons that the predictor must select, or zero for 0.99.
  float recall;
  // The threads to use, or zero to suit the processor.
  size_t threads;
} pi2_calibration;
#endif

// Sends one token of a call through one expert.
typedef struct pi2_route {
  // The token's position in the call.
  uint32_t token;
  // The bank's position in its layer.
  uint32_t expert;
  // What the expert's output is multiplied by.
  float weight;
} pi2_route;

// Neurons, numbered as the weights had them.
typedef struct pi2_neurons {
  // `count` numbers.
  const uint32_t *numbers;
  // How many there are.
  size_t count;
} pi2_neurons;

// One layer's FFN for a batch of tokens.
typedef struct pi2_call {
  // Counted from zero.
  uint32_t layer;
  // `tokens * width` values, one token after another.
  const float *input;
  // How many tokens there are.
  size_t tokens;
  // Activations in a token, which must be the layer's width.
  size_t width;
  // `route_count` routes in any order, or NULL for a layer of one bank.
  const struct pi2_route *routes;
  // How many routes there are.
  size_t route_count;
  // A list for each route, or for each token if there are no routes. NULL asks the predictor.
  const struct pi2_neurons *selection;
  // What the predictor reads in place of `input`, or NULL.
  const float *predictor_input;
  // PI2_PATH_AUTO or one of its siblings. The two paths round differently.
  uint32_t path;
} pi2_call;

// What an engine holds.
typedef struct pi2_info {
  // One more than the highest layer.
  uint32_t layers;
  // All their weights, resident or not.
  uint64_t ffn_bytes;
  // The weights that the cache holds.
  uint64_t cache_bytes;
  // All the engine's memory.
  uint64_t total_bytes;
  // The smallest `memory` that works with the rest of its configuration.
  uint64_t min_bytes;
} pi2_info;

// The shape of a layer.
typedef struct pi2_layer_shape {
  // Its experts, or 1 if it is dense.
  size_t banks;
  // Activations in a token.
  size_t width;
  // The neurons of its first bank.
  size_t neurons;
} pi2_layer_shape;

// What an engine has done.
typedef struct pi2_stats {
  // Neurons that could have been computed, counted for each token.
  uint64_t neurons;
  // Those that were selected.
  uint64_t selected;
  // Neurons whose weights were in RAM. A batch counts each once.
  uint64_t hits;
  // Neurons whose weights had to be read.
  uint64_t misses;
  // Neurons that `pi2_engine_prefetch` asked for.
  uint64_t prefetched;
  // Those that a call then needed.
  uint64_t prefetch_hits;
  // Requests made of the device.
  uint64_t reads;
  // The bytes that they asked for.
  uint64_t flash_bytes;
  // Seconds spent selecting neurons.
  double predict_seconds;
  // Seconds with nothing to do but wait for reads.
  double io_wait_seconds;
} pi2_stats;

#if defined(PI2_HOSTED)
// A matrix in a file, at any alignment, with a row for each output. For a stack of experts it is the
// first one's.
typedef struct pi2_tensor {
  // The position of its file in the list.
  size_t file;
  // Where its first row begins in that file.
  uint64_t offset;
  // The shape of each row.
  struct pi2_row_format format;
  // How many rows one expert has.
  size_t rows;
  // The bytes from each expert's matrix to the next, or zero if they lie end to end. Where gate and
  // up are fused it is the size of both.
  uint64_t stride;
} pi2_tensor;
#endif

#if defined(PI2_HOSTED)
// A dense FFN, one expert, or a stack of experts.
typedef struct pi2_ffn_tensors {
  // Layers ascend, perhaps with gaps. Several entries of one layer are its experts in turn.
  uint32_t layer;
  // How many experts each tensor stacks, or zero for one.
  size_t experts;
  // A row for each neuron, or no rows if there is no gate.
  struct pi2_tensor gate;
  // A row for each neuron.
  struct pi2_tensor up;
  // A row for each output.
  struct pi2_tensor down;
  // PI2_RELU or one of its siblings.
  uint32_t activation;
  // As in `pi2_ffn_format`.
  float threshold;
  // As in `pi2_ffn_format`.
  float alpha;
  // As in `pi2_ffn_format`.
  float limit;
  // The share of tokens that use each expert, or zero for an eighth.
  float usage;
} pi2_ffn_tensors;
#endif

// The caller's own threads.
typedef struct pi2_workers {
  // Passed to `broadcast`. It must outlive the engine.
  void *context;
  // How many threads there are, with the calling one. It never changes a result.
  size_t count;
  // Calls `job(argument)` on this thread and on as many others as are free, and returns when
  // every call that began has ended. Any one call can do all the work.
  void (*broadcast)(void *context, void (*job)(void *argument), void *argument);
} pi2_workers;

// How an engine is set up. Only `kernels` and `exact` can change a result.
typedef struct pi2_config {
  // The most bytes for predictors, scratch, read buffers and cache, or zero for nine tenths of the
  // free memory, within any container's limit. `pi2_engine_init` ignores it, and uses what it is given.
  uint64_t memory;
  // The bytes of weights to keep in RAM, zero for as many as fit, or `PI2_CACHE_NONE`. If `memory` is
  // zero, a size that does not fit is reduced.
  uint64_t cache_bytes;
  // The most tokens in one call, or zero for 128.
  size_t max_batch;
  // Whether to leave the predictors unloaded, and so select every neuron.
  bool exact;
  // The name of a kernel set, or NULL for the fastest.
  const char *kernels;
  // For a file: "uring", "aio", "direct", "buffered", or NULL for the first that works.
  const char *io;
  // The size of the engine's own pool, with the calling thread, or zero to suit the processor.
  // Without an operating system there is no pool, and the calling thread works alone.
  size_t threads;
  // Threads to use in place of that pool, or NULL.
  const struct pi2_workers *workers;
} pi2_config;

// A device that reads asynchronously. Its functions are called one at a time, from any worker.
//
// A buffer belongs to the device from an accepted `submit` until `poll` returns its tag, exactly
// once. By then its bytes must be visible to the polling thread.
typedef struct pi2_storage {
  // Passed to each function. It must outlive the engine.
  void *context;
  // The bytes that can be read.
  uint64_t size;
  // Offsets, addresses and lengths will be multiples of this power of two.
  size_t alignment;
  // The most bytes in one request.
  size_t max_transfer;
  // The most requests outstanding.
  size_t queue_depth;
  // Accepts a read, which may reach past `size` to the next multiple of the alignment.
  // Returns zero, PI2_QUEUE_FULL, or a negated errno.
  int32_t (*submit)(void *context, uint64_t offset, void *buffer, size_t len, uint64_t tag);
  // Takes any one finished read without waiting, or returns false. Its result is the bytes read,
  // or a negated errno. Short and failed reads are tried again.
  bool (*poll)(void *context, uint64_t *tag, int64_t *result);
  // Starts everything submitted so far. May be NULL.
  void (*flush)(void *context);
  // Waits up to this long for a read to finish. May be NULL, and the engine then spins.
  void (*idle)(void *context, uint64_t nanoseconds);
  // Where the processor can read all `size` bytes, as in memory-mapped flash, or NULL. They must
  // outlive the engine and never change. Weights are then used where they lie, with no read buffers
  // and no cache, and the other fields are ignored.
  const void *mapped;
} pi2_storage;

// The memory and the clock of an engine that asks an operating system for neither.
typedef struct pi2_system {
  // What reads land in: the only memory that the device writes. Mapped storage needs none.
  void *buffers;
  // Their size. More than the least lets more reads be in flight.
  size_t buffer_bytes;
  // Everything else: the handle, predictors and scratch. The cache takes what is left.
  void *arena;
  // Its size.
  size_t arena_bytes;
  // Passed to both functions, which several workers may call at once. It must outlive the engine.
  void *context;
  // Nanoseconds since any fixed moment. It may be coarse, but must advance, since only a time-out
  // ends the wait for a dead device.
  uint64_t (*now)(void *context);
  // Called by a worker that has waited long for another. Where workers can share a core, as an RTOS's
  // tasks can, it must let the other run. May be NULL.
  void (*relax)(void *context);
} pi2_system;

// The least memory that `pi2_engine_init` needs. Both sizes allow for any alignment.
typedef struct pi2_sizes {
  // For `buffers`.
  uint64_t buffer_bytes;
  // For `arena`, beside buffers of that size, or of the size given if that is larger. It includes a
  // cache only if the configuration gives that a size.
  uint64_t arena_bytes;
} pi2_sizes;

// Quantised rows, borrowed.
typedef struct pi2_matrix {
  // The shape of each row.
  struct pi2_row_format format;
  // How many rows there are.
  size_t rows;
  // `rows * pi2_row_bytes(format)` bytes, at any alignment.
  const void *data;
} pi2_matrix;

#if defined(PI2_HOSTED)
// What a bank holds, and what calibration measured on samples that it held out. A figure that was not
// measured is NaN.
typedef struct pi2_bank_info {
  // Activations in a token.
  size_t width;
  // How many neurons there are.
  size_t neurons;
  // The bytes of each one's bundle.
  size_t bundle_bytes;
  // The bytes of its predictor, which stays in RAM, or zero if it has none.
  uint64_t predictor_bytes;
  // The share of the neurons that matter which the predictor selects.
  float recall;
  // The share of all neurons that it selects.
  float selected_share;
  // The relative error of the output from rounding alone.
  float quantization_error;
  // The relative error of the output from prediction alone.
  float prediction_error;
} pi2_bank_info;
#endif

#if defined(PI2_HOSTED)
// Selects the neurons for which `scores * projection * x + biases` reaches a threshold.
typedef struct pi2_predictor {
  // A row for each neuron.
  struct pi2_matrix scores;
  // As many rows as `scores` is wide, or none to score the input itself.
  struct pi2_matrix projection;
  // Whether negative results of the projection become zero, as in PowerInfer's predictors.
  bool rectified;
  // A value for each neuron, or NULL.
  const float *biases;
  // The lowest score that is selected.
  float threshold;
} pi2_predictor;
#endif

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// Waits for the whole experts that would otherwise be read during the first calls: all of them if
// they fit, or else those that a restored state names.
enum pi2_status pi2_engine_warm(struct pi2_engine *engine);

// The size of the cache's state. NULL gives zero.
size_t pi2_engine_cache_state_bytes(struct pi2_engine *engine);

// Writes what the cache has learned of the use of whole experts, for a later run of this model at
// any budget. `bytes` must be `pi2_engine_cache_state_bytes`.
enum pi2_status pi2_engine_save_cache_state(struct pi2_engine *engine, void *state, size_t bytes);

// Carries on from a saved state, and starts to read the experts that it expects most.
enum pi2_status pi2_engine_restore_cache_state(struct pi2_engine *engine,
                                               const void *state,
                                               size_t bytes);

#if defined(PI2_HOSTED)
// Makes a bank whose outputs on the samples change least. Where neurons can be skipped, it also gets a
// predictor, a profile and an order on flash. `pi2_bank_describe` gives the measured loss.
enum pi2_status pi2_bank_calibrate(const struct pi2_weights *weights,
                                   const struct pi2_calibration *calibration,
                                   struct pi2_bank **out);
#endif

#if defined(PI2_HOSTED)
// Makes a control for `engine`.
enum pi2_status pi2_control_new(struct pi2_engine *engine, struct pi2_control **out);
#endif

#if defined(PI2_HOSTED)
// Makes the cache `share` of the size that it was opened with, from 0 to 1: the answer to
// `onTrimMemory`. `released`, unless NULL, gets the bytes given back to the system. Those of a
// call in progress follow at the next call, which also refills a cache that has grown.
enum pi2_status pi2_control_resize_cache(const struct pi2_control *control,
                                         double share,
                                         uint64_t *released);
#endif

#if defined(PI2_HOSTED)
// Uses `threads` of the engine's own pool, at least one and at most all. It leaves the caller's
// own workers alone.
enum pi2_status pi2_control_set_threads(const struct pi2_control *control, size_t threads);
#endif

#if defined(PI2_HOSTED)
// Frees the handle, which may be NULL.
void pi2_control_free(struct pi2_control *control);
#endif

// Computes a call into `out`, which is as long as its input.
enum pi2_status pi2_engine_run(struct pi2_engine *engine, const struct pi2_call *call, float *out);

// Starts reading what a call would miss on the decode path, given a guess at its input or its
// routes. It replaces any earlier prefetch, and never changes a result.
enum pi2_status pi2_engine_prefetch(struct pi2_engine *engine, const struct pi2_call *call);

// Keeps prefetches flowing during long work between layers, without waiting.
enum pi2_status pi2_engine_pump(struct pi2_engine *engine);

// Describes the engine.
enum pi2_status pi2_engine_info(struct pi2_engine *engine, struct pi2_info *out);

// Gives the shape of a layer.
enum pi2_status pi2_engine_layer(struct pi2_engine *engine,
                                 uint32_t layer,
                                 struct pi2_layer_shape *out);

// Reports what the engine has done since it was opened, or since the last report with `reset`.
enum pi2_status pi2_engine_stats(struct pi2_engine *engine, bool reset, struct pi2_stats *out);

// Frees the handle, which may be NULL. It waits up to two seconds for reads in flight, and leaks
// the buffers of any that remain. Memory given to `pi2_engine_init` is then the caller's again, but for
// the buffers of reads that the device has still not finished.
void pi2_engine_free(struct pi2_engine *engine);

// The bytes of one row, or zero if the format is not valid.
size_t pi2_row_bytes(struct pi2_row_format format);

// The bytes of one neuron's bundle, or zero if the format is not valid. A bundle holds a
// little-endian float bias for gate and for up if biased, then the rows gate, up and down.
size_t pi2_bundle_bytes(struct pi2_ffn_format format);

#if defined(PI2_HOSTED)
// Opens an engine on `count` FFNs where they lie, in their own encodings, such as the tensors of a GGUF
// file. `paths` holds `files` UTF-8 paths: more than one for a split file. Nothing is written, and no
// expert is read yet.
//
// A file that is cut short, rewritten or replaced, or a read that brings nothing, gives PI2_ERROR_IO
// and the file's name. There are no checksums, so wrong bytes are not noticed.
enum pi2_status pi2_engine_open_in_place(const char *const *paths,
                                         size_t files,
                                         const struct pi2_ffn_tensors *ffns,
                                         size_t count,
                                         const struct pi2_config *config,
                                         struct pi2_engine **out);
#endif

#if defined(PI2_HOSTED)
// The same in the caller's own storage, which is file 0.
enum pi2_status pi2_engine_open_storage_in_place(const struct pi2_storage *storage,
                                                 const struct pi2_ffn_tensors *ffns,
                                                 size_t count,
                                                 const struct pi2_config *config,
                                                 struct pi2_engine **out);
#endif

// Says how much memory `pi2_engine_init` needs for the pack at the start of `storage`. Ask on the target,
// as the size of a pointer counts. It reads the pack's description through `buffers`, which need only
// 1 KiB for that, or twice the storage's alignment if that is more. The arena may be NULL.
enum pi2_status pi2_engine_measure(const struct pi2_storage *storage,
                                   const struct pi2_system *system,
                                   const struct pi2_config *config,
                                   struct pi2_sizes *out);

// Opens the pack at the start of `storage` with the memory and clock of `system`, loads its predictors
// and fills the cache. The memory is the engine's until `pi2_engine_free`. If there is too little, the
// message names a size that works.
//
// After PI2_ERROR_IO from this function or from `pi2_engine_measure`, the device may still hold reads.
// Reset it before using it or the buffers again.
enum pi2_status pi2_engine_init(const struct pi2_storage *storage,
                                const struct pi2_system *system,
                                const struct pi2_config *config,
                                struct pi2_engine **out);

// Rounds `rows` rows of `weights` into `out`, which has `pi2_row_bytes(format)` for each.
enum pi2_status pi2_quantize(struct pi2_row_format format,
                             const float *weights,
                             size_t rows,
                             void *out);

// Writes the exact weights of `matrix` to `out`, row after row.
enum pi2_status pi2_dequantize(struct pi2_matrix matrix, float *out);

// Rearranges `rows` rows of GGUF's Q4_0 or Q8_0 into `out`, of the same size, without loss.
enum pi2_status pi2_import_gguf(struct pi2_row_format format,
                                const void *gguf,
                                size_t rows,
                                void *out);

#if defined(PI2_HOSTED)
// Gets the set called `name`, such as "portable", or for NULL the fastest that this processor runs.
enum pi2_status pi2_kernels_new(const char *name, struct pi2_kernels **out);
#endif

// Gets a set as `pi2_kernels_new` does, in `bytes` of the caller's `memory`: `PI2_KERNELS_BYTES`.
enum pi2_status pi2_kernels_init(const char *name,
                                 void *memory,
                                 size_t bytes,
                                 struct pi2_kernels **out);

// The set's name, valid until it is freed. NULL gives "".
const char *pi2_kernels_name(const struct pi2_kernels *kernels);

// Frees the handle, which may be NULL.
void pi2_kernels_free(struct pi2_kernels *kernels);

#if defined(PI2_HOSTED)
// Makes room for up to `max_tokens` tokens of `width` activations.
enum pi2_status pi2_input_new(size_t width, size_t max_tokens, struct pi2_input **out);
#endif

// The memory that `pi2_input_init` needs.
size_t pi2_input_bytes(size_t width, size_t max_tokens);

// Makes room for up to `max_tokens` tokens of `width` activations, in `bytes` of the caller's `memory`.
enum pi2_status pi2_input_init(size_t width,
                               size_t max_tokens,
                               void *memory,
                               size_t bytes,
                               struct pi2_input **out);

// Quantises `tokens * width` values, one token after another, into `x`.
enum pi2_status pi2_input_set(const struct pi2_kernels *kernels,
                              struct pi2_input *x,
                              const float *values,
                              size_t tokens);

// Frees the handle, which may be NULL.
void pi2_input_free(struct pi2_input *x);

// Writes `matrix.rows` products to `out` for each token of `x`.
enum pi2_status pi2_matmul(const struct pi2_kernels *kernels,
                           struct pi2_matrix matrix,
                           const struct pi2_input *x,
                           float *out);

// Sets `out[i]` to row `rows[i]` times the one token of `x`, for `count` rows, reading no others.
enum pi2_status pi2_gemv_rows(const struct pi2_kernels *kernels,
                              struct pi2_matrix matrix,
                              const uint32_t *rows,
                              size_t count,
                              const struct pi2_input *x,
                              float *out);

// Adds `weights[i]` times row `rows[i]`, for `count` rows, to `out`, which is as wide as a row.
enum pi2_status pi2_accumulate(const struct pi2_kernels *kernels,
                               struct pi2_matrix matrix,
                               const uint32_t *rows,
                               const float *weights,
                               size_t count,
                               float *out);

// Adds the outputs of `count` neurons, for the one token of `x`, to `out`, which is as wide.
// `selected` numbers them among the `neurons` consecutive `bundles`.
enum pi2_status pi2_ffn(const struct pi2_kernels *kernels,
                        struct pi2_ffn_format format,
                        const void *bundles,
                        size_t neurons,
                        const uint32_t *selected,
                        size_t count,
                        const struct pi2_input *x,
                        float *out);

#if !defined(PI2_HOSTED)
// The firmware defines this. It is called on the core that has met a bug in the library, and must
// not return: log the message, then reset or halt. If it does return, that core spins.
extern void pi2_on_panic(const char *message);
#endif

#if defined(PI2_HOSTED)
// Opens the pack at the UTF-8 `path`, loads its predictors and fills the cache. Whole experts
// are not waited for; see `pi2_engine_warm`.
enum pi2_status pi2_engine_open(const char *path,
                                const struct pi2_config *config,
                                struct pi2_engine **out);
#endif

#if defined(PI2_HOSTED)
// The same for a pack at the start of the caller's own storage.
enum pi2_status pi2_engine_open_storage(const struct pi2_storage *storage,
                                        const struct pi2_config *config,
                                        struct pi2_engine **out);
#endif

#if defined(PI2_HOSTED)
// Makes a bank by rounding each weight to its nearest level.
enum pi2_status pi2_bank_quantize(const struct pi2_weights *weights, struct pi2_bank **out);
#endif

#if defined(PI2_HOSTED)
// Makes a bank from a copy of `neurons` bundles that are quantised already, each as
// `pi2_bundle_bytes` describes.
enum pi2_status pi2_bank_from_bundles(struct pi2_ffn_format format,
                                      const void *bundles,
                                      size_t neurons,
                                      struct pi2_bank **out);
#endif

#if defined(PI2_HOSTED)
// Describes the bank.
enum pi2_status pi2_bank_describe(const struct pi2_bank *bank, struct pi2_bank_info *out);
#endif

#if defined(PI2_HOSTED)
// The bank's bundles, one after another, valid until it is freed. NULL gives NULL.
const void *pi2_bank_bundles(const struct pi2_bank *bank);
#endif

#if defined(PI2_HOSTED)
// Gives the bank a copy of a predictor. Without one, every neuron is selected.
enum pi2_status pi2_bank_set_predictor(struct pi2_bank *bank,
                                       const struct pi2_predictor *predictor);
#endif

#if defined(PI2_HOSTED)
// Says what share of tokens select each neuron, from 0 to 1, so that the cache starts warm.
enum pi2_status pi2_bank_set_profile(struct pi2_bank *bank, const float *shares);
#endif

#if defined(PI2_HOSTED)
// Says what share of tokens use the bank: 0.25 for two experts of eight. The default is 1.
enum pi2_status pi2_bank_set_usage(struct pi2_bank *bank, float usage);
#endif

#if defined(PI2_HOSTED)
// Frees the handle, which may be NULL.
void pi2_bank_free(struct pi2_bank *bank);
#endif

#if defined(PI2_HOSTED)
// Begins a pack that appears at the UTF-8 `path` once it is finished. `id` seeds its checksums:
// derive it from the model.
enum pi2_status pi2_builder_new(const char *path, uint64_t id, struct pi2_builder **out);
#endif

#if defined(PI2_HOSTED)
// Appends a bank to a layer. Layers come in order from zero, and a layer's second bank is its
// expert number one.
enum pi2_status pi2_builder_add(struct pi2_builder *builder,
                                uint32_t layer,
                                const struct pi2_bank *bank);
#endif

#if defined(PI2_HOSTED)
// Completes the pack. It frees the builder, even on failure.
enum pi2_status pi2_builder_finish(struct pi2_builder *builder);
#endif

#if defined(PI2_HOSTED)
// Discards an unfinished pack and frees the handle, which may be NULL.
void pi2_builder_free(struct pi2_builder *builder);
#endif

// The message of this thread's latest failure, valid until its next. Never NULL. Without an operating
// system, all tasks and cores share one message, so a failure elsewhere may replace it.
const char *pi2_last_error(void);

// Panics as a bug in the library would, so that you can test how that is handled.
enum pi2_status pi2_test_panic(void);

// The library's version, such as "0.1.0". Use the header of the same version.
const char *pi2_version(void);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* PI2_H */
