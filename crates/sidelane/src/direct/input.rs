//! Handing a frame to its socket. What can wait until the application has answered, waits.

use std::io;

use sidelane_flow::{Protocol, Reason};
use sidelane_stack::{Body, Packet, parse};
use slotmap::DefaultKey as Key;

use super::sockets::{Holder, State};
use super::{Event, Sockets, Stream, Udp};

impl Sockets {
    /// Takes in a frame. Gives the event for a payload that can be lent from it.
    #[inline]
    pub(super) fn input<'a>(&mut self, frame: &'a [u8]) -> Option<Event<'a>> {
        let packet = parse(frame, self.checksums).ok()?;
        match &packet.body {
            Body::Tcp(segment) => {
                let key = match self.last_flow {
                    Some((flow, key)) if flow == packet.flow => Some(key),
                    _ => self.flows.get(&packet.flow).map(|key| self.last_flow.insert((packet.flow, *key)).1),
                };
                if let Some(key) = key
                    && let Some(tcp) = self.streams.get_mut(key)
                    && let State::Open(connection) = &mut tcp.state
                    && tcp.holder == Holder::Application
                    && !(tcp.is_paused || tcp.is_new || tcp.closing.is_some() || segment.is_urgent())
                {
                    let is_lent = connection.input_lent(segment, self.now, &mut self.wire);
                    tcp.touch(key, &mut self.dirty);
                    return is_lent.then_some(Event::Data { stream: Stream(key), bytes: segment.payload });
                }
            }
            &Body::Udp(bytes) if self.udp.contains_key(&packet.flow.local()) => {
                return Some(Event::Datagram { socket: Udp(packet.flow.local()), from: packet.flow.remote(), bytes });
            }
            _ => {}
        }
        self.input_unusual(frame);
        None
    }

    /// Parses the frame again, which keeps the usual path's packet in registers.
    #[cold]
    fn input_unusual(&mut self, frame: &[u8]) {
        let (Ok(packet), Some(&[.., a, b, c, d, e, f])) = (parse(frame, self.checksums), frame.first_chunk::<12>())
        else {
            return;
        };
        let (flow, sender) = (packet.flow, [a, b, c, d, e, f]);
        match (self.flows.get(&flow), packet.body) {
            (Some(&key), Body::Tcp(_)) => self.input_segment(key, &packet, sender),
            (Some(&key), _) => self.input_error(key, &packet),
            (None, Body::IcmpError) if flow.protocol() == Protocol::Udp => self.input_udp_error(&packet),
            (None, Body::Udp(_)) => {}
            (None, _) if self.ports.contains_key(&flow.local()) => self.answer(&packet, sender),
            // It was in the ring when its connection was handed back.
            (None, _) => self.strays.push(packet.ip.to_vec().into()),
        }
    }

    fn input_segment(&mut self, key: Key, packet: &Packet<'_>, sender: [u8; 6]) {
        let Body::Tcp(segment) = &packet.body else { return };
        self.touch(key);
        if matches!(self.streams[key].state, State::Opening(_)) && (!self.shake_hands(key, packet) || segment.is_syn())
        {
            return;
        }
        let tcp = &mut self.streams[key];
        if segment.is_urgent() && tcp.is_adopted() {
            self.strays.push(packet.ip.to_vec().into());
            return self.evict(key, Reason::UrgentData);
        }
        match &mut tcp.state {
            State::Open(connection) => {
                if let Some(closing) = &mut tcp.closing {
                    closing.observe(connection, segment);
                }
                connection.input(segment, self.now, &mut self.wire);
            }
            State::TimeWait(remains) => {
                if remains.input(segment, self.now, &mut self.wire) {
                    self.discard(key);
                    self.answer(packet, sender);
                }
            }
            State::Resolving | State::Opening(_) => {}
        }
    }

    /// RFC 5927: an error counts only if it quotes a segment in flight, and never ends an established connection.
    fn input_error(&mut self, key: Key, packet: &Packet<'_>) {
        let tcp = &mut self.streams[key];
        if tcp.is_adopted() {
            self.strays.push(packet.ip.to_vec().into());
            return self.evict(key, Reason::IcmpError);
        }
        match (&mut tcp.state, packet.complaint()) {
            (State::Opening(handshake), Some((sequence, None))) if handshake.has_sent(sequence) => {
                self.fail(key, io::ErrorKind::HostUnreachable);
            }
            (State::Open(connection), Some((sequence, Some(mtu)))) if connection.has_sent(sequence) => {
                tcp.path.mtu = tcp.path.mtu.min(mtu);
                connection.set_path(tcp.flow, &tcp.path, &tcp.options);
                self.touch(key);
            }
            _ => {}
        }
    }
}
