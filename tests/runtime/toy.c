/* A runtime for two devices whose addresses the host cannot read, and whose streams run nothing
   until something waits for them.

   With -DLEAST it has only the six required functions. With -DREADABLE its memory can be read and
   its streams do not lag, so that Triton's interpreter can stand for its compiler. */
#define _GNU_SOURCE
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum { DEVICES = 2, OUT_OF_MEMORY = 2, INVALID = 11, NOT_READY = 600, MOST = 4096 };
#define CAPACITY ((size_t)256 << 20)

typedef struct { char *address, *bytes; size_t size; int device; } Allocation;
typedef struct Stream Stream;
typedef struct { Stream *stream; long position; } Event;
typedef struct Work { struct Work *next; char *to, *from; size_t size; Event awaited; } Work;
struct Stream { Work *first, *last; long queued, done; };

static pthread_mutex_t lock = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
static void unlock(int *unused) { pthread_mutex_unlock(&lock); }
#define LOCKED __attribute__((cleanup(unlock))) int locked = pthread_mutex_lock(&lock)

static Allocation allocations[MOST];
static Stream streams[MOST];
static int stream_count = DEVICES;
static size_t used[DEVICES];
static __thread int current;
int toy_mallocs, toy_next_error;

size_t toy_used(int device) { return used[device]; }

/* Where a range of the current device's addresses really is. */
static char *bytes_at(const char *address, size_t size) {
  for (Allocation *a = allocations; a < allocations + MOST; a++)
    if (a->address && a->address <= address && address + size <= a->address + a->size)
      return a->device == current ? a->bytes + (address - a->address) : NULL;
  return NULL;
}

static void drain(Stream *stream, long until) {
  while (stream && stream->done < until) {
    Work *work = stream->first;
    drain(work->awaited.stream, work->awaited.position);
    if (work->size) memmove(work->to, work->from, work->size);
    stream->first = work->next, stream->done++;
    free(work);
  }
}

static Stream *resolved(Stream *stream) { return stream ? stream : &streams[current]; }

static void enqueue(Stream *stream, Work work) {
  Work *kept = memcpy(malloc(sizeof work), &work, sizeof work);
  *(stream->first ? &stream->last->next : &stream->first) = kept;
  stream->last = kept, stream->queued++;
#ifdef READABLE
  drain(stream, stream->queued);
#endif
}

static int copy(char *to, const char *from, size_t size, int kind, Stream *stream) {
  int error = toy_next_error;
  toy_next_error = 0;
  Work work = {.to = kind == 2 ? to : bytes_at(to, size), .size = size};
  work.from = kind == 1 ? (char *)from : bytes_at(from, size);
  if (error || !work.to || !work.from) return error ? error : INVALID;
  enqueue(resolved(stream), work);
  return 0;
}

int toyGetDeviceCount(int *count) { return *count = DEVICES, 0; }
int toySetDevice(int index) { return index < 0 || index >= DEVICES ? INVALID : (current = index, 0); }

int toyMalloc(void **pointer, size_t size) {
  LOCKED;
  Allocation *a = allocations;
  while (a->address) a++;
  if (size > CAPACITY - used[current]) return OUT_OF_MEMORY;
  char *bytes = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  memset(bytes, 0xFF, size < 1 << 21 ? size : 1 << 21);
#ifdef READABLE
  *pointer = bytes;
#else
  *pointer = mmap(NULL, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
#endif
  *a = (Allocation){*pointer, bytes, size, current};
  used[current] += size, toy_mallocs++;
  return 0;
}

int toyFree(void *pointer) {
  LOCKED;
  for (Allocation *a = allocations; a < allocations + MOST; a++) {
    if (a->address != pointer || a->device != current) continue;
    munmap(a->address, a->size), munmap(a->bytes, a->size);
    used[current] -= a->size, a->address = NULL;
    return 0;
  }
  return INVALID;
}

int toyDeviceSynchronize(void) {
  LOCKED;
  for (int n = 0; n < stream_count; n++) drain(&streams[n], streams[n].queued);
  return 0;
}

int toyMemcpy(void *to, const void *from, size_t size, int kind) {
  LOCKED;
  int error = copy(to, from, size, kind, NULL);
  drain(resolved(NULL), resolved(NULL)->queued);
  return error;
}

#ifndef LEAST
int toyMemcpyAsync(void *to, const void *from, size_t size, int kind, Stream *stream) {
  LOCKED;
  return copy(to, from, size, kind, stream);
}

int toyMemset(void *address, int value, size_t size) {
  LOCKED;
  char *bytes = bytes_at(address, size);
  return bytes ? (memset(bytes, value, size), 0) : INVALID;
}

int toyMemGetInfo(size_t *left, size_t *total) {
  return *left = CAPACITY - used[current], *total = CAPACITY, 0;
}

int toyMallocHost(void **pointer, size_t size) { return posix_memalign(pointer, 512, size); }
int toyFreeHost(void *pointer) { return free(pointer), 0; }
const char *toyGetErrorString(int error) { return error == INVALID ? "invalid value" : "on fire"; }

int toyStreamCreate(Stream **stream) {
  LOCKED;
  return *stream = &streams[stream_count++], 0;
}

int toyStreamSynchronize(Stream *stream) {
  LOCKED;
  return drain(resolved(stream), resolved(stream)->queued), 0;
}

int toyStreamQuery(Stream *stream) { return resolved(stream)->first ? NOT_READY : 0; }

int toyStreamWaitEvent(Stream *stream, Event *event, unsigned flags) {
  LOCKED;
  return enqueue(resolved(stream), (Work){.awaited = *event}), 0;
}

int toyEventCreate(Event **event) { return *event = calloc(1, sizeof(Event)), 0; }
int toyEventDestroy(Event *event) { return free(event), 0; }

int toyEventRecord(Event *event, Stream *stream) {
  LOCKED;
  return *event = (Event){resolved(stream), resolved(stream)->queued}, 0;
}

int toyEventSynchronize(Event *event) {
  LOCKED;
  return drain(event->stream, event->position), 0;
}

int toyEventQuery(Event *event) { return event->stream->done < event->position ? NOT_READY : 0; }

/* Each piece of work takes a millisecond. */
int toyEventElapsedTime(float *time, Event *start, Event *end) {
  return *time = end->position - start->position, 0;
}
#endif
