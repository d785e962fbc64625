//! Whole connections, from SYN to FIN, with smoltcp's own interface and TCP socket at the other end of a bad link.

use std::io::{IoSlice, IoSliceMut};
use std::time::Duration;

use fastrand::Rng;
use sidelane_flow::{Ending, Flow, Options, Time};
use smoltcp::iface::{Config, Interface, SocketHandle, SocketSet};
use smoltcp::phy::{self, DeviceCapabilities, Medium};
use smoltcp::socket::tcp::{Socket, SocketBuffer};
use smoltcp::time::Instant;
use smoltcp::wire::{HardwareAddress, IpCidr};

use super::link::{Link, Quality};
use super::{Frames, PATH, flow, for_each_seed, noise, pick, segment};
use crate::framing::ETHERNET_LEN;
use crate::{Checksums, Closing, Connection, Handshake, Opening, framed, parse};

const OURS: usize = 0;
const THEIRS: usize = 1;

/// What one end has to send and has received.
struct Transfer {
    outgoing: Vec<u8>,
    written: usize,
    received: Vec<u8>,
}

struct Ours {
    flow: Flow,
    options: Options,
    handshake: Option<Handshake>,
    connection: Option<Box<Connection>>,
    closing: Closing,
    transfer: Transfer,
}

impl Ours {
    fn input(&mut self, frame: &[u8], now: Time, wire: &mut Frames) {
        let (packet, segment) = (parse(frame, Checksums::Finished).unwrap(), segment(frame));
        assert_eq!(packet.flow, self.flow);
        if self.connection.is_none() {
            let Some(handshake) = &mut self.handshake else {
                self.handshake = Handshake::accept(&packet, &PATH, 7, now);
                return;
            };
            match handshake.input(&packet, &self.options, now, wire) {
                Opening::Established(connection) => self.connection = Some(connection),
                outcome => assert!(matches!(outcome, Opening::Pending)),
            }
            if segment.is_syn() {
                return;
            }
        }
        if let Some(connection) = &mut self.connection {
            self.closing.observe(connection, &segment);
            connection.input(&segment, now, wire);
        }
    }

    fn poll(&mut self, now: Time, wire: &mut Frames) -> Time {
        let Some(connection) = &mut self.connection else {
            return self.handshake.as_mut().map_or(Time::NEVER, |handshake| handshake.poll(now, wire).unwrap());
        };
        let Transfer { outgoing, written, received } = &mut self.transfer;
        let mut bytes = vec![0; connection.unread()];
        connection.recv(&mut [IoSliceMut::new(&mut bytes)], false);
        received.extend(bytes);
        if *written < outgoing.len() {
            *written += connection.send(&[IoSlice::new(&outgoing[*written..])], false, now, wire);
        }
        let fin = if *written == outgoing.len() { self.closing.poll(connection, now, wire) } else { Time::NEVER };
        fin.min(connection.poll(now, wire))
    }

    /// Whether the peer's stream has ended.
    fn is_done(&self) -> bool {
        self.connection.as_ref().is_some_and(|connection| connection.ending() == Ending::Closed)
    }
}

struct Theirs {
    interface: Interface,
    sockets: SocketSet<'static>,
    handle: SocketHandle,
    device: Device,
    transfer: Transfer,
    is_done: bool,
}

impl Theirs {
    fn poll(&mut self, now: Time) -> Time {
        let instant = Instant::from_micros((now.0 / 1000) as i64);
        self.interface.poll(instant, &mut self.device, &mut self.sockets);
        let socket = self.sockets.get_mut::<Socket>(self.handle);
        let Transfer { outgoing, written, received } = &mut self.transfer;
        while socket.can_recv() {
            socket.recv(|bytes| (bytes.len(), received.extend_from_slice(bytes))).unwrap();
        }
        self.is_done |= socket.recv_slice(&mut []) == Err(smoltcp::socket::tcp::RecvError::Finished);
        if socket.may_send() {
            *written += socket.send_slice(&outgoing[*written..]).unwrap();
            if *written == outgoing.len() {
                socket.close();
            }
        }
        self.interface.poll(instant, &mut self.device, &mut self.sockets);
        let delay = self.interface.poll_delay(instant, &self.sockets);
        delay.map_or(Time::NEVER, |delay| now + Duration::from_micros(delay.total_micros().max(1)))
    }
}

/// IP packets to and from smoltcp.
#[derive(Default)]
struct Device {
    inbound: Option<Vec<u8>>,
    outbound: Vec<Vec<u8>>,
}

struct Inbound(Vec<u8>);

struct Outbound<'a>(&'a mut Vec<Vec<u8>>);

impl phy::Device for Device {
    type RxToken<'a> = Inbound;
    type TxToken<'a> = Outbound<'a>;

    fn receive(&mut self, _: Instant) -> Option<(Inbound, Outbound<'_>)> {
        Some((Inbound(self.inbound.take()?), Outbound(&mut self.outbound)))
    }

    fn transmit(&mut self, _: Instant) -> Option<Outbound<'_>> {
        Some(Outbound(&mut self.outbound))
    }

    fn capabilities(&self) -> DeviceCapabilities {
        let mut capabilities = DeviceCapabilities::default();
        (capabilities.medium, capabilities.max_transmission_unit) = (Medium::Ip, PATH.mtu.into());
        capabilities
    }
}

impl phy::RxToken for Inbound {
    fn consume<R, F: FnOnce(&[u8]) -> R>(self, read: F) -> R {
        read(&self.0)
    }
}

impl phy::TxToken for Outbound<'_> {
    fn consume<R, F: FnOnce(&mut [u8]) -> R>(self, len: usize, write: F) -> R {
        let mut packet = vec![0; len];
        let result = write(&mut packet);
        self.0.push(packet);
        result
    }
}

fn ends(random: &mut Rng) -> (Ours, Theirs) {
    let [our_transfer, transfer] = [(); 2].map(|()| Transfer {
        outgoing: noise(random.u64(..), pick(random, &[0, 100, 20_000, 300_000])),
        written: 0,
        received: Vec::new(),
    });
    let (flow, we_open, mut device) = (flow(random.bool()), random.bool(), Device::default());
    let mut config = Config::new(HardwareAddress::Ip);
    config.random_seed = random.u64(..);
    let mut interface = Interface::new(config, &mut device, Instant::ZERO);
    interface.update_ip_addrs(|addresses| addresses.extend([IpCidr::new(flow.remote().ip().into(), 24)]));
    let [receive, send] = [(); 2].map(|()| SocketBuffer::new(vec![0; pick(random, &[3000, 60_000, 500_000])]));
    let mut socket = Socket::new(receive, send);
    socket.set_nagle_enabled(random.bool());
    if random.bool() {
        socket.set_tsval_generator(Some(|| 1));
    }
    if we_open {
        socket.listen(flow.remote().port()).unwrap();
    } else {
        socket.connect(interface.context(), flow.local(), flow.remote()).unwrap();
    }
    let mut sockets = SocketSet::new(Vec::new());
    let handle = sockets.add(socket);
    let ours = Ours {
        flow,
        options: Options { no_delay: random.bool(), ..Options::default() },
        handshake: we_open.then(|| Handshake::connect(flow, &PATH, random.u64(..), Time(0))),
        connection: None,
        closing: Closing::default(),
        transfer: our_transfer,
    };
    (ours, Theirs { interface, sockets, handle, device, transfer, is_done: false })
}

#[test]
fn smoltcp_opens_exchanges_every_byte_and_closes_with_us() {
    for_each_seed(100, |seed| {
        let random = &mut Rng::with_seed(seed);
        let quality = Quality { loss: pick(random, &[0, 10, 50]), ..Quality::any(random) };
        let (mut link, mut wire, mut now) = (Link::new(seed, quality), Frames::new(), Time(0));
        let (mut ours, mut theirs) = ends(random);
        loop {
            match link.receive(now) {
                Some((OURS, frame)) => ours.input(&frame, now, &mut wire),
                Some((_, frame)) => theirs.device.inbound = Some(frame[ETHERNET_LEN..].to_vec()),
                None => {}
            }
            let deadline = ours.poll(now, &mut wire).min(theirs.poll(now));
            if ours.is_done() && theirs.is_done {
                break;
            }
            wire.sent.drain(..).for_each(|frame| link.send(THEIRS, frame, now));
            for packet in theirs.device.outbound.drain(..) {
                link.send(OURS, framed([PATH.source, PATH.next_hop], &packet), now);
            }
            now = deadline.min(link.next_arrival());
            // smoltcp waits a second or more after each loss that it does not see at once.
            assert!(now < Time(0) + Duration::from_secs(3600), "stalled under {quality:?}");
        }
        assert!(ours.transfer.received == theirs.transfer.outgoing);
        assert!(theirs.transfer.received == ours.transfer.outgoing);
    });
}
