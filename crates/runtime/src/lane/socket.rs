//! A socket, as its lane sees it.

use sidelane_lane::ready;

use crate::os::sys;
use crate::socket::Socket;

// The lane's readiness goes to `poll` and `epoll` as it is.
const _: () = assert!(
    ready::IN == (libc::EPOLLIN | libc::EPOLLRDNORM) as u32
        && ready::OUT == (libc::EPOLLOUT | libc::EPOLLWRNORM) as u32
        && ready::OUT_BAND == libc::EPOLLWRBAND as u32
        && ready::ALWAYS == (libc::EPOLLERR | libc::EPOLLHUP) as u32
        && ready::PEER_CLOSED == libc::EPOLLRDHUP as u32
);

impl sidelane_lane::Socket for Socket {
    #[inline(always)]
    fn publish(&self, readiness: u32, happened: u32) {
        self.publish(readiness, happened);
    }

    fn kernel_readiness(&self) -> u32 {
        sys::events(self.fd())
    }

    fn kernel_drops(&self) -> u32 {
        sidelane_linux::socket::drops(sys::borrow(self.fd()))
    }

    fn is_kernel_sending(&self) -> bool {
        sys::output_queue(self.fd()) > 0
    }
}
