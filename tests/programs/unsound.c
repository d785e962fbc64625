// The steps of the differential suite that leave a function other than by returning, which Rust frames must not see.

#include <poll.h>
#include <pthread.h>
#include <semaphore.h>
#include <setjmp.h>
#include <signal.h>
#include <stdbool.h>
#include <sys/epoll.h>
#include <sys/select.h>
#include <sys/socket.h>
#include <sys/time.h>
#include <unistd.h>

enum call { READ, RECV, RECVMSG, POLL, SELECT, EPOLL_WAIT };
enum moment { WHILE_BLOCKED, BEFORE_THE_CALL, WHILE_DISABLED };
enum { PAUSE_MICROSECONDS = 15000 };

struct waiter {
    int fd, epoll;
    enum call call;
    enum moment moment;
    sem_t started;
    bool returned, cleaned_up;
};

static struct waiter waiter_for(int fd, enum call call) {
    struct waiter waiter = {.fd = fd, .epoll = epoll_create1(0), .call = call};
    if (call == EPOLL_WAIT) epoll_ctl(waiter.epoll, EPOLL_CTL_ADD, fd, &(struct epoll_event){.events = EPOLLIN});
    return waiter;
}

static long block(const struct waiter *waiter) {
    int fd = waiter->fd;
    char byte;
    fd_set set;
    FD_ZERO(&set);
    FD_SET(fd, &set);
    switch (waiter->call) {
    case READ: return read(fd, &byte, 1);
    case RECV: return recv(fd, &byte, 1, 0);
    case RECVMSG: return recvmsg(fd, &(struct msghdr){.msg_iov = &(struct iovec){&byte, 1}, .msg_iovlen = 1}, 0);
    case POLL: return poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, -1);
    case SELECT: return select(fd + 1, &set, NULL, NULL, NULL);
    case EPOLL_WAIT: return epoll_wait(waiter->epoll, &(struct epoll_event){0}, 1, -1);
    }
    return -1;
}

static void clean_up(void *waiter) { ((struct waiter *)waiter)->cleaned_up = true; }

static void *victim(void *argument) {
    struct waiter *waiter = argument;
    pthread_cleanup_push(clean_up, waiter);
    if (waiter->moment == WHILE_DISABLED) pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, NULL);
    if (waiter->moment == BEFORE_THE_CALL) pthread_cancel(pthread_self());
    sem_post(&waiter->started);
    block(waiter);
    waiter->returned = true;
    pthread_setcancelstate(PTHREAD_CANCEL_ENABLE, NULL);
    pthread_testcancel();
    pthread_cleanup_pop(false);
    return NULL;
}

const char *cancel(int fd, enum call call, enum moment moment) {
    struct waiter waiter = waiter_for(fd, call);
    pthread_t thread;
    void *result;
    waiter.moment = moment;
    sem_init(&waiter.started, 0, 0);
    if (pthread_create(&thread, NULL, victim, &waiter) != 0) return "not started";
    sem_wait(&waiter.started);
    if (moment == WHILE_BLOCKED) usleep(PAUSE_MICROSECONDS);
    if (moment != BEFORE_THE_CALL) pthread_cancel(thread);
    pthread_join(thread, &result);
    close(waiter.epoll);
    if (result != PTHREAD_CANCELED) return "not cancelled";
    if (!waiter.cleaned_up) return "cancelled without its clean-up";
    return waiter.returned ? "cancelled after the call" : "cancelled in the call";
}

static sigjmp_buf landing;

static void jump(int signal) { siglongjmp(landing, signal); }

bool jump_out(int fd, enum call call) {
    const struct waiter waiter = waiter_for(fd, call);
    volatile bool jumped = true;
    sigaction(SIGALRM, &(struct sigaction){.sa_handler = jump, .sa_flags = SA_RESTART}, NULL);
    if (sigsetjmp(landing, true) == 0) {
        setitimer(ITIMER_REAL, &(struct itimerval){.it_value.tv_usec = PAUSE_MICROSECONDS}, NULL);
        block(&waiter);
        jumped = false;
    }
    signal(SIGALRM, SIG_IGN);
    close(waiter.epoll);
    return jumped;
}

pid_t vfork_shell(const char *shell, const char *script, int stdio) {
    pid_t child = vfork();
    if (child == 0) {
        if (stdio >= 0) {
            dup2(stdio, STDIN_FILENO);
            dup2(stdio, STDOUT_FILENO);
            close(stdio);
        }
        execl(shell, shell, "-c", script, (char *)NULL);
        _exit(127);
    }
    return child;
}

struct job {
    void (*work)(void *);
    void *argument;
    pid_t child;
};

static void *fork_and_work(void *argument) {
    struct job *job = argument;
    job->child = fork();
    if (job->child == 0) job->work(job->argument);
    pthread_exit(NULL);
}

// The fork is on a thread of its own, so that the child's stack holds only C.
pid_t fork_until_thread_exit(void (*work)(void *), void *argument) {
    struct job job = {work, argument, -1};
    pthread_t thread;
    if (pthread_create(&thread, NULL, fork_and_work, &job) == 0) pthread_join(thread, NULL);
    return job.child;
}
