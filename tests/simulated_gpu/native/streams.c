// Streams and events. All work is done at once, but each stream keeps a vector clock: how much of every stream's work
// is certain to be over. So two uses of the same memory that CUDA would not have ordered are found.
#include "shared.h"

#include <pthread.h>

#define MAX_STREAMS 1100  // torch makes at most 128 for a device
#define REMEMBERED 2048

typedef uint32_t Clock[MAX_STREAMS];
typedef struct {
  const char *start, *end;
  int stream, writes;
  uint32_t tick;
} Use;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static Clock clocks[MAX_STREAMS], host_clock;
static int device_of[MAX_STREAMS] = {0, 1, 2, 3, 4, 5, 6, 7};  // the default streams come first
static int stream_count = MAX_GPUS;
static Use uses[REMEMBERED];
static long use_count;

long sim_races;
volatile long sim_is_stuck;
void (*sim_on_wait)(void);

// A handle is 16 times the stream's number. CUDA's own small handles all mean a device's default stream.
static int number(cudaStream_t stream, int device) { return (uintptr_t)stream < 16 ? device : (uintptr_t)stream / 16; }

static void catch_up(uint32_t *later, const uint32_t *earlier) {
  pthread_mutex_lock(&lock);
  for (int at = 0; at < stream_count; at++)
    if (earlier[at] > later[at]) later[at] = earlier[at];
  pthread_mutex_unlock(&lock);
}

void sim_touch(cudaStream_t stream, int device, const char *start, size_t bytes, int writes) {
  int own = number(stream, device);
  int races = 0;
  catch_up(clocks[own], host_clock);
  pthread_mutex_lock(&lock);
  for (Use *use = uses; use < uses + REMEMBERED; use++) {
    int overlaps = use->start < start + bytes && start < use->end;
    races |= overlaps && (writes || use->writes) && clocks[own][use->stream] < use->tick;
  }
  uses[use_count++ % REMEMBERED] = (Use){start, start + bytes, own, writes, ++clocks[own][own]};
  sim_races += races;
  pthread_mutex_unlock(&lock);
}

void sim_order(cudaStream_t later, int later_device, cudaStream_t earlier, int earlier_device) {
  catch_up(clocks[number(later, later_device)], clocks[number(earlier, earlier_device)]);
}

// How much work a stream has been given, and how much of that the host has waited for.
uint32_t sim_given(cudaStream_t stream, int device) { return clocks[number(stream, device)][number(stream, device)]; }
uint32_t sim_awaited(cudaStream_t stream, int device) { return host_clock[number(stream, device)]; }

static cudaError_t waited(void) {
  while (sim_is_stuck) {}
  if (sim_on_wait) sim_on_wait();
  return cudaSuccess;
}

void finish_device(void) {
  for (int at = 0; at < stream_count; at++)
    if (device_of[at] == current_device) catch_up(host_clock, clocks[at]);
}

cudaError_t cudaDeviceSynchronize(void) {
  finish_device();
  return waited();
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  catch_up(host_clock, clocks[number(stream, current_device)]);
  return waited();
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int priority) {
  if (stream_count == MAX_STREAMS) return last_error = cudaErrorMemoryAllocation;
  long at = __sync_fetch_and_add(&stream_count, 1);
  device_of[at] = current_device;
  *stream = (cudaStream_t)(16 * at);
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned flags) {
  return cudaStreamCreateWithPriority(stream, flags, 0);
}

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
  *least = 0;
  *greatest = -1;
  return cudaSuccess;
}

cudaError_t cudaStreamGetPriority(cudaStream_t stream, int *priority) {
  *priority = 0;
  return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t stream) { return cudaSuccess; }

// An event is a copy of a stream's clock.

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) {
  *event = calloc(1, sizeof(Clock));
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  REFUSE_AFTER_FORK;
  free(event);
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  REFUSE_AFTER_FORK;
  memset(event, 0, sizeof(Clock));
  catch_up((uint32_t *)event, clocks[number(stream, current_device)]);
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) {
  return cudaEventRecord(event, stream);
}

// This leaves the host's clock alone. NCCL's watchdog asks all the time, which would hide every missing wait.
cudaError_t cudaEventQuery(cudaEvent_t event) {
  REFUSE_AFTER_FORK;
  return cudaSuccess;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  catch_up(host_clock, (uint32_t *)event);
  return waited();
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
  catch_up(clocks[number(stream, current_device)], (uint32_t *)event);
  return cudaSuccess;
}

cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t start, cudaEvent_t end) {
  *milliseconds = 0;
  return cudaSuccess;
}

// No CUDA graph is ever being captured.

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status) {
  *status = cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(
    cudaStream_t stream, enum cudaStreamCaptureStatus *status, unsigned long long *id, cudaGraph_t *graph,
    const cudaGraphNode_t **nodes, const cudaGraphEdgeData **edges, size_t *count) {
  if (id) *id = 0;
  return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaThreadExchangeStreamCaptureMode(enum cudaStreamCaptureMode *mode) { return cudaSuccess; }
