/* Stubs under the names of Onload's extension library, as a program has them when Onload is not loaded. */
#include <errno.h>

#pragma GCC diagnostic ignored "-Wunused-parameter"

int onload_is_present(void) { return 0; }
int onload_fd_stat(int fd, void *stat) { return 0; }
int onload_fd_check_feature(int fd, int feature) { return -ENOSYS; }
int onload_thread_set_spin(int kind, int spins) { return 0; }
int onload_thread_get_spin(unsigned *kinds) { return -ENOSYS; }
int onload_set_stackname(int who, int scope, const char *name) { return 0; }
int onload_zc_send(void *messages, int count, int flags) { return -ENOSYS; }
