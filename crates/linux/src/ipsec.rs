//! IPsec policies, which a lane would send past in the clear.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};

use linux_raw_sys::netlink::NLM_F_DUMP;
use rustix::net::netlink::XFRM;
use sidelane_flow::{Flow, Reason};

use crate::netlink::{Attributes, Netlink, Request, family, field};
use crate::{Error, Step};

// From `linux/xfrm.h`.
const GET_POLICY: u16 = 0x15;
const GET_POLICY_COUNTS: u16 = 0x25;
const XFRMA_SPD_INFO: u16 = 1;
const POLICY_GROUP: u32 = 4;

/// The policies of the opening thread's namespace, unless the kernel cannot list any.
pub struct Ipsec {
    requests: Option<Netlink>,
    events: Option<Netlink>,
}

impl Ipsec {
    /// Starts to follow them.
    pub fn open() -> io::Result<Self> {
        Ok(Self {
            requests: Netlink::open_optional(XFRM, &[])?,
            events: Netlink::open_optional(XFRM, &[POLICY_GROUP])?,
        })
    }

    /// Readable when [`Ipsec::changed`] should be called.
    pub fn events(&self) -> Option<BorrowedFd<'_>> {
        self.events.as_ref().map(AsFd::as_fd)
    }

    /// Whether the policies have changed since the last call.
    pub fn changed(&mut self) -> bool {
        let mut changed = false;
        let lost = self.events.as_mut().is_some_and(|events| events.events(|_, _| changed = true));
        changed || lost
    }

    /// Checks that no policy selects the flow in either direction. Nothing is cached, since a socket's own policy
    /// is set without an event.
    pub fn check(&mut self, flow: &Flow) -> Result<(), Error> {
        let Some(requests) = &mut self.requests else { return Ok(()) };
        let any = |body: &[u8]| Some(Attributes::after(4, body).get(XFRMA_SPD_INFO)?.iter().any(|&count| count != 0));
        let mut covered = false;
        if requests.ask(Request::new(GET_POLICY_COUNTS, 0, &[0; 4]), any).step("counting IPsec policies")? {
            let each = |policy: &[u8]| {
                // A remote port of zero stands for any source.
                covered |= flow.remote().port() == 0
                    || [*flow, flow.reversed()].iter().any(|way| selects(policy, way).unwrap_or(true));
            };
            requests.ask_all(Request::new(GET_POLICY, NLM_F_DUMP, &[]), each).step("listing IPsec policies")?;
        }
        if covered { Err(Reason::Ipsec.into()) } else { Ok(()) }
    }
}

/// Whether a `struct xfrm_selector` matches packets from the flow's local end to its remote one.
fn selects(selector: &[u8], flow: &Flow) -> Option<bool> {
    let matches = |end: SocketAddr, address: usize, port: usize, prefix: usize| {
        let bits = match end.ip() {
            IpAddr::V4(ip) => u128::from(ip.to_bits()) << 96,
            IpAddr::V6(ip) => ip.to_bits(),
        };
        let shared = (bits ^ u128::from_be_bytes(field(selector, address)?)).leading_zeros();
        let [port, mask] = [field(selector, port)?, field(selector, port + 2)?].map(u16::from_be_bytes);
        Some(shared >= u32::from(*selector.get(prefix)?) && (port ^ end.port()) & mask == 0)
    };
    let (kind, protocol) = (u16::from_ne_bytes(field(selector, 40)?), *selector.get(44)?);
    Some(
        [0, family(flow.local().ip()).into()].contains(&kind)
            && [0, flow.protocol() as u8].contains(&protocol)
            && matches(flow.remote(), 0, 32, 42)?
            && matches(flow.local(), 16, 36, 43)?,
    )
}
