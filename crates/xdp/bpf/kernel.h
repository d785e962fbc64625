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

// Hides a value from the compiler, so that the verifier sees the check of its bounds where it is written.
#define OPAQUE(value) asm volatile("" : "+r"(value))
#define BARRIER() asm volatile("" ::: "memory")

// Whether `len` is from 1 to `most`. clang would test a copy, from which an older verifier learns nothing of `len`.
INLINE bool is_in_range(u64 *len, u64 most) {
    u64 less = *len - 1;
    OPAQUE(less);
    if (less >= most) return 0;
    OPAQUE(less);
    *len = less + 1;
    return 1;
}

// A map's attributes are written into its BTF as array lengths.
#define ATTRIBUTE(name, value) int (*name)[value]
enum { MAP_HASH = 1, MAP_ARRAY = 2, MAP_PERCPU_ARRAY = 6, MAP_ARRAY_OF_MAPS = 12, MAP_SOCKETS = 15, MAP_XSK = 17 };
enum { MAP_RINGBUF = 27 };
enum { NO_PREALLOC = 1, MMAPABLE = 1 << 10 };

#define MAP(kind, flags, entries, key, value) \
    ATTRIBUTE(type, kind);                    \
    ATTRIBUTE(map_flags, flags);              \
    ATTRIBUTE(max_entries, entries);          \
    ATTRIBUTE(key_size, sizeof(key));         \
    ATTRIBUTE(value_size, sizeof(value))

enum { XDP_DROP = 1, XDP_PASS = 2, XDP_REDIRECT = 4 };
enum { TCX_NEXT = -1, TCX_PASS = 0, TCX_DROP = 2 };
enum { ACCEPT = -1, DROP = 0 };
enum { PACKET_HOST = 0, PACKET_MULTICAST = 2, PACKET_OTHERHOST = 3, PACKET_LOOPBACK = 5 };
enum { AF_INET = 2, AF_INET6 = 10 };
enum { EINVAL = 22, CSUM_LEVEL_QUERY = 0, RB_NO_WAKEUP = 1, RB_FORCE_WAKEUP = 2, ADJ_ROOM_NET = 0 };
enum { ADJ_ROOM_FIXED_GSO = 1, ADJ_ROOM_ENCAP_IPV4 = 2, ADJ_ROOM_NO_CSUM_RESET = 1 << 5, ADJ_ROOM_ENCAP_L2_SHIFT = 56 };

struct xdp_md {
    u32 data, data_end, data_meta, ingress_ifindex, rx_queue_index;
};

struct bpf_sock {
    u32 bound_dev_if, family;
};

struct __sk_buff {
    u32 len, pkt_type, mark, queue_mapping, protocol, vlan_present, vlan_tci, vlan_proto, priority;
    u32 ingress_ifindex, ifindex, tc_index, cb[5], hash, tc_classid, data, data_end, napi_id;
    u32 family, addresses_and_ports[12], data_meta;
    u64 flow_keys, tstamp;
    u32 wire_len, gso_segs;
    struct bpf_sock *sk;
    u32 gso_size, tstamp_type;
    u64 hwtstamp;
};

static void *(*const bpf_map_lookup_elem)(void *map, const void *key) = (void *)1;
static u64 (*const bpf_ktime_get_ns)(void) = (void *)5;
static long (*const bpf_skb_store_bytes)(void *skb, u32 offset, const void *from, u32 len, u64 flags) = (void *)9;
static long (*const bpf_l4_csum_replace)(void *skb, u32 offset, u64 from, u64 to, u64 size) = (void *)11;
static long (*const bpf_skb_vlan_push)(void *skb, u16 protocol, u16 tag) = (void *)18;
static long (*const bpf_skb_load_bytes)(const void *skb, u32 offset, void *to, u32 len) = (void *)26;
static long (*const bpf_skb_pull_data)(void *skb, u32 len) = (void *)39;
static long (*const bpf_xdp_adjust_head)(void *context, int shrinkage) = (void *)44;
static u64 (*const bpf_get_socket_cookie)(void *skb) = (void *)46;
static long (*const bpf_skb_adjust_room)(void *skb, int growth, u32 mode, u64 flags) = (void *)50;
static long (*const bpf_redirect_map)(void *map, u64 key, u64 otherwise) = (void *)51;
static long (*const bpf_xdp_adjust_tail)(void *context, int growth) = (void *)65;
static long (*const bpf_skb_load_bytes_relative)(const void *skb, u32 offset, void *to, u32 len, u32 start) = (void *)68;
static struct bpf_sock *(*const bpf_sk_lookup_udp)(void *context, void *tuple, u32 len, u64 netns, u64 flags) = (void *)85;
static long (*const bpf_sk_release)(struct bpf_sock *socket) = (void *)86;
static long (*const bpf_probe_read_kernel)(void *to, u32 len, const void *from) = (void *)113;
static long (*const bpf_sk_assign)(void *skb, void *socket, u64 flags) = (void *)124;
static long (*const bpf_ringbuf_output)(void *ring, const void *from, u64 len, u64 flags) = (void *)130;
static void *(*const bpf_ringbuf_reserve)(void *ring, u64 len, u64 flags) = (void *)131;
static void (*const bpf_ringbuf_submit)(void *record, u64 flags) = (void *)132;
static long (*const bpf_csum_level)(void *skb, u64 level) = (void *)135;
static u64 (*const bpf_ktime_get_coarse_ns)(void) = (void *)160;
static u64 (*const bpf_xdp_get_buff_len)(void *context) = (void *)188;
static long (*const bpf_xdp_load_bytes)(void *context, u32 offset, void *to, u32 len) = (void *)189;
static long (*const bpf_xdp_store_bytes)(void *context, u32 offset, const void *from, u32 len) = (void *)190;
static u64 (*const bpf_ktime_get_tai_ns)(void) = (void *)208;

INLINE void *entry(void *array, u32 index) { return bpf_map_lookup_elem(array, &index); }

char licence[] SECTION("license") = "Dual MIT/GPL";
