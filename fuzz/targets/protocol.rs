//! A client's bytes and descriptors into a channel, and the requests that result into the agent's unprivileged steps.
#![no_main]

use std::io::IoSlice;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;

use arbitrary::Arbitrary;
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};
use serde::Serialize;
use serde::de::DeserializeOwned;
use sidelane_control::{Channel, Error, Hello, Notice, Reply, Request};
use sidelane_flow::{Path, Time};
use sidelane_linux::packet;
use sidelane_stack::{Connection, Wire};

const MOST_PIECES: usize = 32;
const MOST_FDS: usize = 3;

#[derive(Arbitrary, Debug)]
enum Piece<'a> {
    /// Any bytes, with this many descriptors.
    Raw { bytes: &'a [u8], fds: u8 },
    /// Any bytes behind a header that tells their length, sent in two parts.
    Framed { body: &'a [u8], claimed_fds: u8, fds: u8, cut: u8 },
    /// A well-formed request that carries any packet.
    Reinject(&'a [u8]),
}

struct Conversation {
    client: UnixStream,
    agent: Channel<UnixStream>,
    passed: UnixStream,
    greeted: bool,
    /// The descriptors that were sent and have not come out.
    in_transit: usize,
}

impl Conversation {
    fn say(&mut self, piece: &Piece<'_>) -> Result<(), Error> {
        let framed = |body: &[u8], fds: u32| [&(body.len() as u32).to_le_bytes(), &fds.to_le_bytes(), body].concat();
        match *piece {
            Piece::Raw { bytes, fds } => self.write(bytes, fds),
            Piece::Framed { body, claimed_fds, fds, cut } => {
                let bytes = framed(body, u32::from(claimed_fds) % (MOST_FDS as u32 + 1));
                let (first, rest) = bytes.split_at(usize::from(cut).min(bytes.len()));
                self.write(first, fds).and_then(|()| self.write(rest, 0))
            }
            Piece::Reinject(packet) => {
                let request = Request::Reinject(vec![packet.to_vec().into()]);
                self.write(&framed(&postcard::to_stdvec(&request).unwrap(), 0), 0)
            }
        }
    }

    /// Sends, and serves whatever has become whole.
    fn write(&mut self, bytes: &[u8], fds: u8) -> Result<(), Error> {
        let fds = vec![self.passed.as_fd(); if bytes.is_empty() { 0 } else { usize::from(fds) % (MOST_FDS + 1) }];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MOST_FDS))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        assert!(fds.is_empty() || control.push(SendAncillaryMessage::ScmRights(&fds)));
        sendmsg(&self.client, &[IoSlice::new(bytes)], &mut control, SendFlags::DONTWAIT).expect("sending");
        self.in_transit += fds.len();
        self.greeted = self.greeted || self.next::<Hello>()?.is_some();
        while self.greeted
            && let Some(request) = self.next()?
        {
            handle(request);
        }
        Ok(())
    }

    fn next<M: Serialize + DeserializeOwned>(&mut self) -> Result<Option<M>, Error> {
        let Some((message, fds)): Option<(M, Vec<OwnedFd>)> = self.agent.receive()? else { return Ok(None) };
        self.in_transit = self.in_transit.checked_sub(fds.len()).expect("more descriptors came than were sent");
        assert_round_trip(&message);
        Ok(Some(message))
    }
}

fn assert_round_trip<M: Serialize + DeserializeOwned>(message: &M) {
    let bytes = postcard::to_stdvec(message).expect("a message that was decoded cannot be encoded");
    let again: M = postcard::from_bytes(&bytes).expect("a message that was encoded cannot be decoded");
    assert_eq!(postcard::to_stdvec(&again).unwrap(), bytes);
}

struct Nowhere;

impl Wire for Nowhere {
    fn transmit(&mut self, len: usize, fill: impl FnOnce(&mut [u8])) -> bool {
        fill(&mut vec![0; len]);
        true
    }
}

/// Gives a request's contents to all that reads them without a system call.
fn handle(request: Request) {
    match request {
        Request::Prepend(unread) => handle(Request::Reinject(unread.into_iter().map(|(.., packet)| packet).collect())),
        Request::Reinject(packets) => {
            for mut bytes in packets.into_iter().map(|packet| packet.into_vec()) {
                let Some(flow) = packet::prepare(&mut bytes) else { continue };
                let mut again = bytes.clone();
                assert_eq!((packet::prepare(&mut again), again), (Some(flow), bytes), "preparing spoilt a packet");
            }
        }
        Request::Thaw { flow, snapshot, options } => {
            let (sequence, acknowledgement) = (snapshot.rcv_nxt, snapshot.snd_una);
            let fin = packet::Segment { sequence, acknowledgement, flags: packet::FIN, ..Default::default() };
            assert!(!fin.packet(&flow.reversed()).is_empty());
            // The same snapshot travels the other way too, in `Reply::Frozen`.
            let (path, now) = (Path { interface: 1, source: [2; 6], next_hop: [4; 6], mtu: 1500 }, Time(1 << 32));
            if let Ok(mut connection) = Connection::adopt(flow, &path, &snapshot, &options, now) {
                assert!(connection.poll(now, &mut Nowhere) > now);
                assert_eq!(connection.export(now, &mut Nowhere).unread, snapshot.unread);
            }
        }
        _ => {}
    }
}

/// What a client does with the agent's words.
fn hear<M: Serialize + DeserializeOwned>(body: &[u8]) {
    postcard::from_bytes::<M>(body).iter().for_each(assert_round_trip);
}

/// The kernel hands out the lowest free numbers, so one that has leaked changes these.
fn free_numbers() -> Vec<i32> {
    let pairs: Vec<_> = (0..4).map(|_| UnixStream::pair().unwrap()).collect();
    pairs.iter().flat_map(|(first, second)| [first.as_raw_fd(), second.as_raw_fd()]).collect()
}

libfuzzer_sys::fuzz_target!(|case: (bool, Vec<Piece<'_>>)| {
    let (greeted, pieces) = case;
    let before = free_numbers();
    let ((client, agent), (passed, _)) = (UnixStream::pair().unwrap(), UnixStream::pair().unwrap());
    let mut conversation = Conversation { client, agent: Channel::new(agent), passed, greeted, in_transit: 0 };
    let outcome = pieces.iter().take(MOST_PIECES).try_for_each(|piece| conversation.say(piece));
    assert!(matches!(outcome, Ok(()) | Err(Error::Malformed)), "{outcome:?}");
    drop(conversation);
    assert_eq!(free_numbers(), before, "a descriptor has leaked");
    if let Some(Piece::Framed { body, .. }) = pieces.first() {
        hear::<Reply>(body);
        hear::<Notice>(body);
    }
});
