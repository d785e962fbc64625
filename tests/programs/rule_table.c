// A preload library that gives every interface a table of n-tuple rules, laid out by the kernel's own header.
//
// The table is the file `table`, so that the agent and `ethtool` see the same one. It has four slots, each the
// `ethtool_rx_flow_spec` that was inserted. Other files change its ways while they exist: `off` turns the feature off,
// `special` has the driver choose the locations, and `stall` holds up every insertion.
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <linux/ethtool.h>
#include <linux/sockios.h>
#include <net/if.h>
#include <stdarg.h>
#include <sys/file.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { SLOTS = 4 };

static int exists(const char *name) { return access(name, F_OK) == 0; }

static int edit(struct ethtool_rxnfc *request, struct ethtool_rx_flow_spec *slots) {
    unsigned at = request->fs.location, count = 0;
    switch (request->cmd) {
    case ETHTOOL_GRXCLSRLCNT:
    case ETHTOOL_GRXCLSRLALL:
        for (at = 0; at < SLOTS; at++) {
            if (!slots[at].flow_type) continue;
            if (request->cmd == ETHTOOL_GRXCLSRLALL) {
                if (count == request->rule_cnt) return EMSGSIZE;
                request->rule_locs[count] = at;
            }
            count++;
        }
        request->rule_cnt = count;
        request->data = SLOTS | (request->cmd == ETHTOOL_GRXCLSRLCNT && exists("special") ? RX_CLS_LOC_SPECIAL : 0);
        return 0;
    case ETHTOOL_SRXCLSRLINS:
        if (exists("special")) {
            if (at != RX_CLS_LOC_ANY) return EINVAL;
            for (at = 0; at < SLOTS && slots[at].flow_type;) at++;
            if (at == SLOTS) return ENOSPC;
        }
        if (at >= SLOTS) return EINVAL;
        request->fs.location = at;
        slots[at] = request->fs;
        return 0;
    default:
        if (at >= SLOTS || !slots[at].flow_type) return ENOENT;
        if (request->cmd == ETHTOOL_GRXCLSRULE)
            request->fs = slots[at];
        else
            slots[at] = (struct ethtool_rx_flow_spec){0};
        return 0;
    }
}

static int serve(struct ethtool_rxnfc *request) {
    struct ethtool_rx_flow_spec slots[SLOTS] = {0};
    while (request->cmd == ETHTOOL_SRXCLSRLINS && exists("stall")) usleep(1000);
    int file = open("table", O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    int error = file < 0 || flock(file, LOCK_EX) || read(file, slots, sizeof slots) < 0 ? EIO : edit(request, slots);
    if (!error && pwrite(file, slots, sizeof slots, 0) != sizeof slots) error = EIO;
    close(file);
    errno = error;
    return error ? -1 : 0;
}

int ioctl(int fd, unsigned long code, ...) {
    va_list rest;
    va_start(rest, code);
    struct ifreq *argument = va_arg(rest, struct ifreq *);
    va_end(rest);
    if (code == SIOCETHTOOL) {
        struct ethtool_value *request = (void *)argument->ifr_data;
        if (request->cmd >= ETHTOOL_GRXCLSRLCNT && request->cmd <= ETHTOOL_SRXCLSRLINS) return serve((void *)request);
        if (request->cmd == ETHTOOL_GFLAGS) {
            request->data = exists("off") ? 0 : ETH_FLAG_NTUPLE;
            return 0;
        }
    }
    return syscall(SYS_ioctl, fd, code, argument);
}
