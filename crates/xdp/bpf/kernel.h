// The little of the kernel's BPF interface that the programs use, so that they build without its headers.
#pragma once

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef _Bool bool;

#define SECTION(name) __attribute__((section(name), used))
#define INLINE static inline __attribute__((always_inline))
#define unlikely(condition) __builtin_expect(!!(condition), 0)
#define READ_ONCE(place) (*(volatile typeof(place) *)&(place))

// Converts 16 bits to or from the network's byte order.
#if __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__
#define net16(value) __builtin_bswap16(value)
#else
#define net16(value) ((u16)(value))
#endif

// A map's attributes are written into its BTF as array lengths.
#define ATTRIBUTE(name, value) int (*name)[value]
enum { MAP_HASH = 1, MAP_ARRAY = 2, MAP_PERCPU_ARRAY = 6, MAP_XSK = 17 };
enum { NO_PREALLOC = 1, MMAPABLE = 1 << 10 };

enum { XDP_DROP = 1, XDP_PASS = 2, XDP_REDIRECT = 4 };
enum { TCX_NEXT = -1, TCX_DROP = 2 };

struct xdp_md {
    u32 data, data_end, data_meta, ingress_ifindex, rx_queue_index;
};

struct __sk_buff {
    u32 len, pkt_type, mark, queue_mapping, protocol, vlan_present, vlan_tci, vlan_proto, priority;
};

// The loader takes the offsets and sizes of these two from the running kernel's BTF.
struct xdp_buff {
    void *data_hard_start;
    u32 frame_sz;
} __attribute__((preserve_access_index));

struct skb_shared_info {
    u16 gso_size;
} __attribute__((preserve_access_index));

#define kernel_sizeof(type) __builtin_preserve_type_info(*(type *)0, 1)

static void *(*const bpf_map_lookup_elem)(void *map, const void *key) = (void *)1;
static long (*const bpf_skb_load_bytes)(const void *skb, u32 offset, void *to, u32 len) = (void *)26;
static long (*const bpf_redirect_map)(void *map, u64 key, u64 otherwise) = (void *)51;
static long (*const bpf_probe_read_kernel)(void *to, u32 len, const void *from) = (void *)113;
static u64 (*const bpf_xdp_get_buff_len)(struct xdp_md *context) = (void *)188;
static u64 (*const bpf_ktime_get_tai_ns)(void) = (void *)208;
