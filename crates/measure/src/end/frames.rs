//! The level without a protocol: Ethernet frames as long as those that TCP or UDP would send.

use std::io::{self, ErrorKind};

use sidelane::frames::{Filter, Port};

use super::game;
use super::player::{Channel, Player, Timeout};
use crate::orders::Role;
use crate::plan::{MAX_SIZE, Payload, Protocol};
use crate::site;

/// IEEE 802's first EtherType for local experiments.
const ETHER_TYPE: u16 = 0x88b5;
const ETHERNET_LEN: usize = 14;
/// The Ethernet header and the payload's length, which a link that pads short frames would otherwise lose.
const PREFIX_LEN: usize = ETHERNET_LEN + 2;

pub(super) fn play(player: &mut Player) -> io::Result<()> {
    let orders = player.orders;
    let (link, path) = site::way(orders.local, orders.peer)?;
    let mut port = Port::open(&link.name)?;
    player.bind(|_| port.capture(Filter::EtherType(ETHER_TYPE)))?;
    if orders.role == Role::Pong {
        player.ready()?;
    }
    let ethernet = [&path.next_hop[..], &path.source, &ETHER_TYPE.to_be_bytes()].concat();
    let ip_len = if orders.peer.is_ipv4() { 20 } else { 40 };
    // TCP's header has the timestamp option.
    let transport_len = if orders.turn.protocol == Protocol::Tcp { 32 } else { 8 };
    let layout = Layout {
        ethernet: ethernet.try_into().expect("two addresses and a type"),
        payload_at: ETHERNET_LEN + ip_len + transport_len,
    };
    game::play(player, Frames { port, layout })
}

struct Layout {
    ethernet: [u8; ETHERNET_LEN],
    payload_at: usize,
}

impl Layout {
    /// Writes all but the payload, and gives the room for that.
    #[inline]
    fn write<'a>(&self, frame: &'a mut [u8]) -> &'a mut [u8] {
        let (headers, payload) = frame.split_at_mut(self.payload_at);
        headers[..ETHERNET_LEN].copy_from_slice(&self.ethernet);
        headers[ETHERNET_LEN..PREFIX_LEN].copy_from_slice(&(payload.len() as u16).to_be_bytes());
        headers[PREFIX_LEN..].fill(0);
        payload
    }

    #[inline]
    fn payload<'a>(&self, frame: &'a [u8]) -> Option<&'a [u8]> {
        let len = u16::from_be_bytes(*frame.get(ETHERNET_LEN..)?.first_chunk()?);
        frame.get(self.payload_at..self.payload_at + usize::from(len))
    }
}

struct Frames {
    port: Port,
    layout: Layout,
}

impl Channel for Frames {
    #[inline]
    fn send(&mut self, payload: &[u8]) -> io::Result<()> {
        let fill = |frame: &mut [u8]| self.layout.write(frame).copy_from_slice(payload);
        let queued = self.port.send_with(self.layout.payload_at + payload.len(), fill);
        self.port.flush();
        if queued { Ok(()) } else { Err(ErrorKind::WriteZero.into()) }
    }

    #[inline]
    fn receive(&mut self, mut look: impl FnMut(&[u8])) -> io::Result<bool> {
        let mut timeout = Timeout::default();
        while !timeout.is_over() {
            if let Some(frame) = self.port.receive()?.next_frame()
                && let Some(payload) = self.layout.payload(&frame)
            {
                look(payload);
                return Ok(true);
            }
        }
        Ok(false)
    }

    #[inline]
    fn answer(&mut self, payload: Payload, _: &mut [u8; MAX_SIZE]) -> io::Result<()> {
        let (mut batch, at) = (self.port.receive()?, self.layout.payload_at);
        if let Some(mut frame) = batch.next_frame()
            && let Some(len) = self.layout.payload(&frame).map(<[u8]>::len)
        {
            // The client counts a reply that finds the ring full as lost.
            frame.reply_with(at + len, |message, reply| {
                let room = self.layout.write(reply);
                if payload == Payload::Read {
                    room.copy_from_slice(&message[at..at + len]);
                }
            });
        }
        Ok(())
    }
}
