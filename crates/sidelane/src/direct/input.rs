//! Handing a frame to its socket. What can wait until the application has answered, waits.

use std::io;
use std::net::SocketAddr;

use sidelane_flow::{Flow, Protocol, Reason};
use sidelane_ring::Frame;
use sidelane_sheet::Counters;
use sidelane_stack::{Body, Expected, Malformed, Packet, Segment, alleged_flow, parse};
use slotmap::DefaultKey as Key;

use super::sockets::{Holder, State};
use super::{Event, Sockets, Stream, Udp};

/// Whom the frames of a flow go to.
#[derive(Clone, Copy)]
pub(super) enum Recipient {
    Stream(Key),
    Port { socket: Udp, from: SocketAddr },
}

impl Sockets {
    /// Takes in a frame. Gives the event for a payload that can be lent from it.
    #[inline(always)]
    pub(super) fn input<'a>(&mut self, frame: Frame<'a>) -> Option<Event<'a>> {
        let (key, segment) = match &self.last_flow {
            Some((flow, Recipient::Stream(key))) => match flow.segment(frame.bytes, frame.is_verified) {
                Some(segment) => (*key, segment),
                None => return self.input_unexpected(frame),
            },
            Some((flow, Recipient::Port { socket, from })) => match flow.datagram(frame.bytes, frame.is_verified) {
                Some(bytes) => return Some(Event::Datagram { socket: *socket, from: *from, bytes }),
                None => return self.input_unexpected(frame),
            },
            None => return self.input_unexpected(frame),
        };
        self.lend(key, &segment, frame).then_some(Event::Data { stream: Stream(key), bytes: segment.payload })
    }

    /// Takes in a frame that is not of the last flow, or is not plain.
    #[inline(never)]
    fn input_unexpected<'a>(&mut self, frame: Frame<'a>) -> Option<Event<'a>> {
        let Ok(Packet { flow, body, .. }) = self.parse(frame) else {
            self.count_bad_frame(alleged_flow(frame.bytes)?);
            return None;
        };
        let (expected, socket, from) = (Expected::new(&flow, self.checksums), Udp(flow.local()), flow.remote());
        if let Body::Udp(bytes) = body
            && self.udp.find(socket.0).is_some()
        {
            self.last_flow = Some((expected, Recipient::Port { socket, from }));
            return Some(Event::Datagram { socket, from, bytes });
        }
        if let (Body::Tcp(segment), Some(&key)) = (body, self.flows.get(&flow)) {
            self.last_flow = Some((expected, Recipient::Stream(key)));
            return self
                .lend(key, &segment, frame)
                .then_some(Event::Data { stream: Stream(key), bytes: segment.payload });
        }
        self.input_unusual(frame);
        None
    }

    #[inline(always)]
    fn parse<'a>(&self, frame: Frame<'a>) -> Result<Packet<'a>, Malformed> {
        parse(frame.bytes, self.checksums.unless_verified(frame.is_verified))
    }

    /// Counts a frame that failed a check as dropped. Only an adopted stream has a kernel to go back to.
    #[cold]
    fn count_bad_frame(&mut self, flow: Flow) {
        if let Some(port) = self.udp.get(&flow.local()).filter(|_| flow.protocol() == Protocol::Udp) {
            self.wire.ledger.add(&port.entry, Counters { drops: 1, ..Counters::default() });
        } else if let Some(&key) = self.flows.get(&flow) {
            self.touch(key);
            let tcp = &mut self.streams[key];
            if let State::Open(connection) = &tcp.state
                && tcp.bad_frames.count(connection.info().segments_in)
                && tcp.is_adopted()
            {
                self.evict(key, Reason::BadFrames);
            }
        }
    }

    /// Takes in a stream's segment. Returns whether its payload is the application's to take from the frame.
    #[inline(always)]
    fn lend(&mut self, key: Key, segment: &Segment<'_>, frame: Frame<'_>) -> bool {
        if let Some(tcp) = self.streams.get_mut(key)
            && let State::Open(connection) = &mut tcp.state
            && tcp.holder == Holder::Application
            && !(tcp.is_paused || tcp.is_new || tcp.closing.is_some())
            && connection.input_lent(segment, self.now)
        {
            tcp.touch(key, &mut self.dirty);
            return true;
        }
        self.input_unusual(frame);
        false
    }

    /// Parses the frame again, which keeps the usual path's packet in registers.
    #[inline(never)]
    fn input_unusual(&mut self, frame: Frame<'_>) {
        let (Ok(packet), Some(&[.., a, b, c, d, e, f])) = (self.parse(frame), frame.bytes.first_chunk::<12>()) else {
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
