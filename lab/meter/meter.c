// A QEMU plugin that counts the cache lines which cross nodes. docs/lab.md says what it models.
//
// It sees every load and store of the guest, the kernel's too, and gives each node one cache with
// CLOCK replacement. The guest opens and closes a window with a marked no-op (lab/guest/meter.py).
// Each window is appended to a file as lines of "place local remote transferred", then "end".
#include <inttypes.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

// Version 1 of QEMU's plugin interface, as in QEMU 7.2. Debian ships no header for it.
typedef uint64_t PluginId;
typedef void AccessCallback(unsigned cpu, uint32_t info, uint64_t address, void *data);
void qemu_plugin_register_vcpu_tb_trans_cb(PluginId, void (*)(PluginId, void *block));
void qemu_plugin_register_vcpu_mem_cb(void *instruction, AccessCallback *, int flags, int kinds, void *data);
size_t qemu_plugin_tb_n_insns(void *block);
void *qemu_plugin_tb_get_insn(void *block, size_t index);
size_t qemu_plugin_insn_size(void *instruction);
uint64_t qemu_plugin_insn_vaddr(void *instruction);
const uint8_t *qemu_plugin_insn_data(void *instruction);
bool qemu_plugin_mem_is_store(uint32_t info);
void *qemu_plugin_get_hwaddr(uint32_t info, uint64_t address);
bool qemu_plugin_hwaddr_is_io(void *hwaddr);
uint64_t qemu_plugin_hwaddr_phys_addr(void *hwaddr);
enum { NO_REGISTERS = 0, LOADS_AND_STORES = 3 };
int qemu_plugin_version = 1;

enum { MOST_NODES = 4, LINE_BYTES = 64, CACHE_LINES = (4 << 20) / LINE_BYTES, PAGE_BYTES = 4096 };
enum Miss { LOCAL, REMOTE, TRANSFERRED, MISS_KINDS };
enum Order { WARM = 1, OPEN, CLOSE };
static const char ORDER_MARK[] = "\x0f\x1f\x84\x00MET";

// A line's state has three groups of bits, each with a bit for each node, and the dirty bit.
enum { CACHED = 1, USED = 1 << 4, IN_RING = 1 << 8, DIRTY = 1 << 12, CACHED_ANYWHERE = 15 };
static uint16_t *lines;
static struct { uint32_t ring[CACHE_LINES], hand; } caches[MOST_NODES];

enum { PLACE_BITS = 20, PLACES = 1 << PLACE_BITS };
static struct { uint64_t address, misses[MISS_KINDS]; } places[PLACES];
static size_t places_used;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static bool watching;
static uint64_t nodes, cpus_per_node, node_span;
static const char *output;

static void count(uint64_t address, enum Miss miss) {
  size_t at = address * 0x9E3779B97F4A7C15ull >> (64 - PLACE_BITS);
  while (places[at].address && places[at].address != address) at = (at + 1) % PLACES;
  if (!places[at].address && ++places_used == PLACES) {
    fputs("meter: the window touched more places than can be counted\n", stderr);
    abort();
  }
  places[at].address = address;
  places[at].misses[miss]++;
}

static void admit(unsigned node, uint32_t line) {
  for (;;) {
    uint32_t *slot = &caches[node].ring[caches[node].hand++ % CACHE_LINES];
    uint16_t *victim = &lines[*slot];
    if (*victim & USED << node) {
      *victim &= ~(USED << node);
      continue;
    }
    if (*victim & CACHED << node) *victim &= ~DIRTY;
    *victim &= ~((CACHED | IN_RING) << node);
    *slot = line;
    return;
  }
}

static void on_access(unsigned cpu, uint32_t info, uint64_t address, void *instruction_address) {
  if (!watching) return;
  void *hwaddr = qemu_plugin_get_hwaddr(info, address);
  if (!hwaddr || qemu_plugin_hwaddr_is_io(hwaddr)) return;
  uint64_t physical = qemu_plugin_hwaddr_phys_addr(hwaddr);
  if (physical >= nodes * node_span) return;

  unsigned node = cpu / cpus_per_node;
  bool store = qemu_plugin_mem_is_store(info);
  uint16_t *line = &lines[physical / LINE_BYTES];
  uint16_t mine = CACHED << node, hit = mine | USED << node | (store ? DIRTY : 0);
  if ((*line & hit) == hit && (!store || (*line & CACHED_ANYWHERE) == mine)) return;

  pthread_mutex_lock(&lock);
  // The kernel's data is known by the code that uses it, and a process's by its page.
  uint64_t place = address >> 63 ? (uint64_t)instruction_address : address & -(uint64_t)PAGE_BYTES;
  uint16_t others = *line & CACHED_ANYWHERE & ~mine;
  if (others && (store || *line & DIRTY)) count(place, TRANSFERRED);
  else if (!(*line & mine)) count(place, physical / node_span == node ? LOCAL : REMOTE);
  if (!(*line & IN_RING << node)) admit(node, physical / LINE_BYTES);
  if (store) *line = (*line & ~others) | DIRTY;
  else if (others) *line &= ~DIRTY;
  *line |= (CACHED | USED | IN_RING) << node;
  pthread_mutex_unlock(&lock);
}

static void write_window(void) {
  FILE *file = fopen(output, "a");
  if (!file) {
    perror(output);
    abort();
  }
  for (size_t at = 0; at < PLACES; at++) {
    const uint64_t *misses = places[at].misses;
    if (places[at].address)
      fprintf(file, "%" PRIu64 " %" PRIu64 " %" PRIu64 " %" PRIu64 "\n", places[at].address,
              misses[LOCAL], misses[REMOTE], misses[TRANSFERRED]);
  }
  fputs("end\n", file);
  fclose(file);
}

static void obey(enum Order order) {
  pthread_mutex_lock(&lock);
  if (order == CLOSE && watching) write_window();
  memset(places, 0, sizeof places);
  places_used = 0;
  watching = order != CLOSE;
  pthread_mutex_unlock(&lock);
}

static void on_block(PluginId id, void *block) {
  (void)id;
  for (size_t index = 0; index < qemu_plugin_tb_n_insns(block); index++) {
    void *instruction = qemu_plugin_tb_get_insn(block, index);
    const uint8_t *code = qemu_plugin_insn_data(instruction);
    size_t mark = sizeof ORDER_MARK - 1;
    if (qemu_plugin_insn_size(instruction) == mark + 1 && !memcmp(code, ORDER_MARK, mark)) obey(code[mark]);
    // Outside windows too: switching with qemu_plugin_reset can trip an assertion in QEMU 7.2.
    qemu_plugin_register_vcpu_mem_cb(instruction, on_access, NO_REGISTERS, LOADS_AND_STORES,
                                     (void *)qemu_plugin_insn_vaddr(instruction));
  }
}

int qemu_plugin_install(PluginId id, const void *info, int count, char **arguments) {
  (void)info;
  uint64_t node_mb = 0;
  for (int index = 0; index < count; index++) {
    if (!strncmp(arguments[index], "output=", 7)) output = strdup(arguments[index] + 7);
    sscanf(arguments[index], "nodes=%" SCNu64, &nodes);
    sscanf(arguments[index], "cpus_per_node=%" SCNu64, &cpus_per_node);
    sscanf(arguments[index], "node_mb=%" SCNu64, &node_mb);
  }
  if (!output || !nodes || nodes > MOST_NODES || !cpus_per_node || !node_mb) return 1;
  // QEMU 7.2 adds a memory block's offset twice, so each node spans twice its size.
  node_span = 2 * (node_mb << 20);
  lines = calloc(nodes * node_span / LINE_BYTES, sizeof *lines);
  qemu_plugin_register_vcpu_tb_trans_cb(id, on_block);
  return !lines;
}
