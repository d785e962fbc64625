//! One client: its two sockets, and what it holds.

use std::collections::HashMap;
use std::fmt;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::net::sockopt::{set_socket_send_buffer_size_force, socket_domain, socket_send_buffer_size, socket_type};
use rustix::net::{AddressFamily, SocketFlags, SocketType, socketpair};
use serde::de::{Deserialize, Deserializer, Error as _, SeqAccess, Visitor};
use sidelane_control::{Channel, Error, Hello, LaneId, Notice, Reply, Request, VERSION};
use sidelane_flow::Mode;
use sidelane_linux::foreign::{Foreign, drop_aside};
use sidelane_linux::routing::Link;
use slotmap::Key;

use crate::checkpoints::Checkpoints;
use crate::holders::Family;
use crate::recent::Recent;

slotmap::new_key_type! {
    /// A client, and the token of its sockets in the epoll set.
    pub(crate) struct ClientId;
}

/// The bytes of unread notices at which a client may ask for no more.
const MOST_UNREAD: usize = 1 << 20;

pub(crate) fn socket_pair() -> rustix::io::Result<(OwnedFd, OwnedFd)> {
    socketpair(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::CLOEXEC, None)
}

pub(crate) fn is_unix_stream(socket: &Foreign) -> bool {
    (socket_domain(socket), socket_type(socket)) == (Ok(AddressFamily::UNIX), Ok(SocketType::STREAM))
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Stage {
    /// It has yet to say hello.
    Silent,
    /// Its interfaces are being attached.
    Waiting,
    Welcome,
}

#[expect(clippy::large_enum_variant, reason = "one lives at a time, on the stack")]
pub(crate) enum Message {
    /// `None` if it is of another release.
    Hello(Option<Hello>),
    Request(Request, Vec<Foreign>),
}

pub(crate) struct Client {
    pub stage: Stage,
    /// `None` if its processes are hidden from us.
    pub family: Option<Family>,
    /// The user who connected, or whose process forked this one.
    pub user: u32,
    /// The only interfaces that it uses, unless empty.
    pub interfaces: Vec<String>,
    /// The interfaces that it never uses.
    pub excluded: Vec<String>,
    /// Its `--mode`.
    pub mode: Option<Mode>,
    pub lanes: Vec<LaneId>,
    /// The file of each.
    pub checkpoints: HashMap<LaneId, Arc<Checkpoints>>,
    pub former_flows: Recent,
    /// How many of its watches are open.
    pub watches: usize,
    id: ClientId,
    poller: Arc<OwnedFd>,
    requests: Socket,
    notices: Option<Socket>,
}

/// A channel, and what the epoll set reports of it.
struct Socket {
    channel: Channel,
    interest: Option<EventFlags>,
    /// Whether part of a message waits for room.
    clogged: bool,
}

impl Socket {
    fn new(fd: OwnedFd) -> Self {
        Self { channel: Channel::new(fd), interest: None, clogged: false }
    }

    /// If the client has gone, that shows when its requests end: those that it sent first still count.
    fn flush(&mut self) {
        self.clogged = self.channel.flush() == Ok(false);
    }

    fn listen(&mut self, poller: &OwnedFd, id: ClientId, wanted: Option<EventFlags>) -> rustix::io::Result<()> {
        let token = EventData::new_u64(id.data().as_ffi());
        match (self.interest, wanted) {
            (now, wanted) if now == wanted => {}
            (_, None) => epoll::delete(poller, &self.channel)?,
            (None, Some(events)) => epoll::add(poller, &self.channel, token, events)?,
            (Some(_), Some(events)) => epoll::modify(poller, &self.channel, token, events)?,
        }
        self.interest = wanted;
        Ok(())
    }
}

impl Client {
    pub fn new(id: ClientId, socket: OwnedFd, family: Option<Family>, user: u32, poller: Arc<OwnedFd>) -> Self {
        Self {
            stage: Stage::Silent,
            family,
            user,
            interfaces: Vec::new(),
            excluded: Vec::new(),
            mode: None,
            lanes: Vec::new(),
            checkpoints: HashMap::new(),
            former_flows: Recent::default(),
            watches: 0,
            id,
            poller,
            requests: Socket::new(socket),
            notices: None,
        }
    }

    /// Whether it may take frames that the host has a use for.
    pub fn is_privileged(&self) -> bool {
        self.user == 0 || self.user == rustix::process::geteuid().as_raw()
    }

    /// Whether a link is among those that it uses, and among those that are `named` for the agent.
    pub fn may_use(&self, link: &Link, named: &[String]) -> bool {
        let allows = |names: &[String]| names.is_empty() || names.contains(&link.name);
        allows(named) && allows(&self.interfaces) && !self.excluded.contains(&link.name)
    }

    /// Whether it is still there to take an answer, at this very moment.
    pub fn is_waiting(&self) -> bool {
        !self.requests.channel.has_hung_up()
    }

    /// The next message, unless the last one's answer is still to be given or taken.
    pub fn receive(&mut self) -> Result<Option<Message>, Error> {
        let channel = &mut self.requests.channel;
        let foreign = |fds: Vec<OwnedFd>| fds.into_iter().map(Foreign::from).collect::<Vec<_>>();
        Ok(match self.stage {
            _ if self.requests.clogged => None,
            Stage::Waiting => None,
            Stage::Silent => channel.receive()?.map(|(Greeting(hello), fds)| {
                drop(foreign(fds));
                Message::Hello(hello)
            }),
            Stage::Welcome => channel.receive()?.map(|(request, fds)| Message::Request(request, foreign(fds))),
        })
    }

    pub fn reply(&mut self, reply: &Reply, fds: &[BorrowedFd<'_>]) {
        match self.requests.channel.send(reply, fds) {
            Ok(()) | Err(Error::Closed) => self.requests.flush(),
            // It would wait for ever, or take the next answer for this one.
            Err(_) => drop(rustix::net::shutdown(&self.requests.channel, rustix::net::Shutdown::Both)),
        }
    }

    /// Replies, and makes room for all of it in the socket, where it would outlast the agent. Returns whether it is there.
    pub fn reply_at_once(&mut self, reply: &Reply) -> bool {
        self.reply(reply, &[]);
        let socket = &mut self.requests;
        if socket.clogged
            && let Ok(usual) = socket_send_buffer_size(&socket.channel)
        {
            // The kernel doubles what it is given.
            let _ = set_socket_send_buffer_size_force(&socket.channel, usual + socket.channel.backlog());
            socket.flush();
            let _ = set_socket_send_buffer_size_force(&socket.channel, usual / 2);
        }
        !socket.clogged
    }

    /// Opens the socket for notices, and sends it with `welcome`.
    pub fn welcome(&mut self, welcome: &Reply) -> rustix::io::Result<()> {
        let (ours, theirs) = socket_pair()?;
        (self.stage, self.notices) = (Stage::Welcome, Some(Socket::new(ours)));
        self.reply(welcome, &[theirs.as_fd()]);
        Ok(())
    }

    pub fn notify(&mut self, notice: &Notice) {
        let Some(notices) = &mut self.notices else { return };
        if notices.channel.send(notice, &[]).is_ok() && !notices.clogged {
            notices.flush();
            // Without memory for this, the rest goes out after the client's next request.
            let _ = self.listen();
        }
    }

    pub fn ignores_notices(&self) -> bool {
        self.notices.as_ref().is_some_and(|notices| notices.clogged && notices.channel.backlog() > MOST_UNREAD)
    }

    /// Sends what had to wait.
    pub fn flush(&mut self) {
        let sockets = [Some(&mut self.requests), self.notices.as_mut()];
        sockets.into_iter().flatten().filter(|socket| socket.clogged).for_each(Socket::flush);
    }

    /// Has the epoll set report what the client is now waited on for. A hang-up is always reported.
    pub fn listen(&mut self) -> rustix::io::Result<()> {
        let events = match self.stage {
            _ if self.requests.clogged => EventFlags::OUT,
            Stage::Waiting => EventFlags::empty(),
            Stage::Silent | Stage::Welcome => EventFlags::IN,
        };
        self.requests.listen(&self.poller, self.id, Some(events))?;
        let Some(notices) = &mut self.notices else { return Ok(()) };
        notices.listen(&self.poller, self.id, notices.clogged.then_some(EventFlags::OUT))
    }

    pub fn hang_up(mut self) {
        for socket in [Some(&mut self.requests), self.notices.as_mut()].into_iter().flatten() {
            // Closing does neither of these while another process has a copy of the descriptor.
            let _ = socket.listen(&self.poller, self.id, None);
            let _ = rustix::net::shutdown(&socket.channel, rustix::net::Shutdown::Both);
        }
        // Descriptors that were sent and not yet taken close with them.
        drop_aside((self.requests, self.notices));
    }
}

/// A [`Hello`] of any release. What follows the version is read only if that is ours.
struct Greeting(Option<Hello>);

impl<'de> Deserialize<'de> for Greeting {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_tuple(2, Self(None))
    }
}

impl<'de> Visitor<'de> for Greeting {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a hello")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut fields: A) -> Result<Self, A::Error> {
        match fields.next_element()? {
            Some(VERSION) => {
                let hello = |(interfaces, excluded, mode)| Hello { version: VERSION, interfaces, excluded, mode };
                Ok(Self(fields.next_element()?.map(hello)))
            }
            Some(_) => Ok(Self(None)),
            None => Err(A::Error::missing_field("version")),
        }
    }
}
