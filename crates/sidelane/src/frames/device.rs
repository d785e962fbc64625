//! A port as smoltcp's device.

use smoltcp::phy::{self, DeviceCapabilities, Medium};
use smoltcp::time::Instant;

use super::batch::Exit;
use super::input::Bytes;
use super::{MAX_FRAME, Port};

const ETHERNET_HEADER: usize = 14;

/// smoltcp reads each frame where it arrived and writes its own in the ring, and each leaves at once.
///
/// The trait has no errors. Once the agent has stopped or the interface has gone nothing arrives, and [`Port::wait`]
/// says why.
impl phy::Device for Port {
    type RxToken<'a> = Arrived<'a>;
    type TxToken<'a> = Room<'a>;

    #[inline]
    fn receive(&mut self, _: Instant) -> Option<(Arrived<'_>, Room<'_>)> {
        self.look().ok()?.then_some(())?;
        let bytes = self.input.next_frame()?;
        self.exit.note_received(&bytes);
        Some((Arrived(bytes), Room(&mut self.exit)))
    }

    #[inline]
    fn transmit(&mut self, _: Instant) -> Option<Room<'_>> {
        self.is_untidy = true;
        // A device that has left frames in the ring is busy, and smoltcp keeps what it cannot send for its next poll.
        self.exit.egress.kick();
        (self.lease.ended.is_none() && !self.exit.egress.is_busy()).then_some(Room(&mut self.exit))
    }

    fn capabilities(&self) -> DeviceCapabilities {
        let mut capabilities = DeviceCapabilities::default();
        capabilities.medium = Medium::Ethernet;
        capabilities.max_transmission_unit = (usize::from(self.lease.link.mtu) + ETHERNET_HEADER).min(MAX_FRAME);
        capabilities
    }
}

/// A frame that is lent to smoltcp.
pub struct Arrived<'a>(Bytes<'a>);

impl phy::RxToken for Arrived<'_> {
    #[inline]
    fn consume<R, F: FnOnce(&[u8]) -> R>(self, read: F) -> R {
        read(&self.0)
    }
}

/// smoltcp's leave to send one frame.
pub struct Room<'a>(&'a mut Exit);

impl phy::TxToken for Room<'_> {
    #[inline]
    fn consume<R, F: FnOnce(&mut [u8]) -> R>(self, len: usize, write: F) -> R {
        let (mut write, mut outcome) = (Some(write), None);
        self.0.push(len, |frame| outcome = write.take().map(|write| write(frame)));
        self.0.egress.kick();
        // With the ring full the frame is lost, as on a congested link, but smoltcp must still write it.
        outcome.or_else(|| write.map(|write| write(&mut vec![0; len]))).expect("the frame was written once")
    }
}
