/* Runs a command under a seccomp filter, as systemd does: confine RULE... -- COMMAND...
 *
 * kill=N   the system call of this number kills
 * deny=N   it fails with EPERM
 * family=N sockets of this family cannot be made
 * wx=0     no memory may be made executable
 */
#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

static struct sock_filter steps[BPF_MAXINSNS];
static unsigned short count;

/* The call `number` ends in `action` if its `argument` passes `test` against `value`. */
static void add(unsigned number, int argument, unsigned test, unsigned value, unsigned action)
{
    const struct sock_filter rule[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ, number, 0, 3),
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, args) + 8 * argument),
        BPF_JUMP(BPF_JMP | test, value, 0, 1),
        BPF_STMT(BPF_RET, action),
    };
    memcpy(steps + count, rule, sizeof rule);
    count += sizeof rule / sizeof *rule;
}

int main(int argc, char **argv)
{
    int at = 1;
    for (unsigned value; at < argc && strcmp(argv[at], "--"); at++)
        if (sscanf(argv[at], "kill=%u", &value) == 1)
            add(value, 0, BPF_JGE, 0, SECCOMP_RET_KILL_PROCESS);
        else if (sscanf(argv[at], "deny=%u", &value) == 1)
            add(value, 0, BPF_JGE, 0, SECCOMP_RET_ERRNO | EPERM);
        else if (sscanf(argv[at], "family=%u", &value) == 1)
            add(SYS_socket, 0, BPF_JEQ, value, SECCOMP_RET_ERRNO | EAFNOSUPPORT);
        else if (!strcmp(argv[at], "wx=0"))
            add(SYS_mprotect, 2, BPF_JSET, PROT_EXEC, SECCOMP_RET_ERRNO | EPERM);
        else
            return 2;
    steps[count++] = (struct sock_filter)BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW);
    if (prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){ count, steps }) == 0)
        execvp(argv[at + 1], argv + at + 1);
    perror("confine");
    return 2;
}
