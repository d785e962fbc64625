//! The messages.
//!
//! A client holds two stream sockets. On the first it sends a [`Hello`] and then [`Request`]s, and reads one
//! [`Reply`] to each. On the second it reads [`Notice`]s. When the first closes, the agent thaws the client's
//! promoted connections from their checkpoints and takes its lanes back.
//!
//! A client that has lost its agent has a third socket, to a standby. On that it sends [`Rescue`]s, and reads one
//! [`Reply`] to each.

use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};
use sidelane_checkpoint::Ticket;
use sidelane_flow::{Flow, Mode, ModeReason, Options, Path, Protocol, Reason, Snapshot, Stamp};
use sidelane_linux::repair::{SavedOptions, SavedSocket};
use sidelane_ring::{Class, Grant};

/// The agent's abstract Unix address. Each network namespace has its own.
pub const ADDRESS: &[u8] = b"sidelane/agent";

/// Changes with every change to a message, to [`Reason`] or to shared memory.
pub const VERSION: u32 = 13;

/// The first message, answered by [`Reply::Welcome`] or [`Reply::Refused`].
#[derive(Debug, Hash, Serialize, Deserialize)]
pub struct Hello {
    /// The client's [`VERSION`]. It comes first in every release.
    pub version: u32,
    /// Interfaces to attach before the answer, and to keep to. If empty, any may be attached on demand.
    pub interfaces: Vec<String>,
    /// Interfaces that are never attached or used for this client.
    pub excluded: Vec<String>,
    /// The mode to attach them in, if the agent leaves that to its clients.
    pub mode: Option<Mode>,
}

impl Default for Hello {
    fn default() -> Self {
        Self { version: VERSION, interfaces: Vec::new(), excluded: Vec::new(), mode: None }
    }
}

/// An attached interface.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attached {
    /// Its index.
    pub interface: u32,
    /// How its frames arrive.
    pub mode: Mode,
    /// Why they do not arrive faster.
    pub why: Option<ModeReason>,
}

/// A lane, among all of the agent's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct LaneId {
    /// The index of its interface.
    pub interface: u32,
    /// Its number there.
    pub number: u32,
}

/// An IP packet, without an Ethernet header.
pub type Packet = serde_bytes::ByteBuf;

/// Datagrams that the application has yet to read, each with the index of the interface that it came by, and its time
/// if the socket asks for that.
pub type Unread = Vec<(u32, Option<Stamp>, Packet)>;

/// What a client asks. Any request may be [`Reply::Refused`].
#[derive(Debug, Serialize, Deserialize)]
#[expect(clippy::large_enum_variant, reason = "only one at a time is held")]
pub enum Request {
    /// Carries one end of a socket pair, on which a child about to be forked will say [`Hello`] if it ever needs
    /// the agent. The child is admitted because its parent was. There is no reply.
    Fork,
    /// Asks for a new lane. Answered by [`Reply::Lane`]. If it carries a Unix stream socket, the lane's descriptors are
    /// sent there, with an empty message, and not with the answer.
    OpenLane {
        /// An index that [`Reply::NeedLane`] gave.
        interface: u32,
    },
    /// Gives up a lane that has no flows. Answered by [`Reply::Done`].
    CloseLane(LaneId),
    /// Carries an established TCP socket, to be steered and frozen. The agent keeps the descriptor until the thaw.
    /// Answered by [`Reply::NeedLane`], or by [`Reply::Frozen`] and then [`Reply::Done`]. After a refusal in the place
    /// of any of these, the socket has its connection.
    Freeze {
        /// The lanes to choose from, at most one for each interface.
        lanes: Vec<LaneId>,
    },
    /// Rebuilds a frozen socket, ends its steering and drops its descriptor. Answered by [`Reply::Done`] once the
    /// kernel has the connection, its ending included.
    Thaw {
        /// The connection.
        flow: Flow,
        /// Its state.
        snapshot: Snapshot,
        /// Of these, `no_delay`, `cork` and `keep_alive.enabled` are written to the socket. The client has set
        /// the others itself.
        options: Options,
    },
    /// Ends a frozen connection that the lane has given up: the agent ends its steering, leaves the socket
    /// disconnected and drops its descriptor. Answered by [`Reply::Done`].
    Abandon(Flow),
    /// Carries an established TCP socket whose peer is on this host, and asks for the pipe between the two. The agent
    /// keeps the descriptor for as long as that lasts. Answered by [`Reply::Piped`] once both ends have asked.
    Pipe,
    /// As [`Request::Pipe`], for a UDP socket and one of its peers. The agent keeps no descriptor, and
    /// [`Request::Unsteer`] ends the pipe. Answered by [`Reply::PipedDatagrams`].
    PipeDatagrams {
        /// The peer.
        remote: SocketAddr,
        /// Whether the socket has another pipe. If not it gets a filter, which the client must take off after its last.
        is_filtered: bool,
        /// Whether it sends to that peer.
        sends: bool,
    },
    /// Carries a socket, and ends its pipes if it has any. Answered by [`Reply::Done`] once the kernel has been given what
    /// was unread in both ways, and the agent has dropped both descriptors.
    Unpipe,
    /// The same for the client that has the pipe, which may be unable to pass a descriptor.
    LeavePipe(Flow),
    /// Carries a UDP socket, and asks the way to one of its peers. The agent notes the flow, so that it can tell of
    /// changes, but keeps no descriptor. Answered by [`Reply::Steered`] or [`Reply::NeedLane`].
    Steer {
        /// The peer.
        remote: SocketAddr,
        /// Whether arriving datagrams are steered too. The request may be repeated to turn this on.
        inbound: bool,
        /// The latch of this socket's other flows, to be shared. Without one a new latch is made, closed.
        latch: Option<u32>,
        /// The lanes to choose from, at most one for each interface.
        lanes: Vec<LaneId>,
    },
    /// Forgets these UDP flows. A latch goes with its last flow. Answered by [`Reply::Done`].
    Unsteer(Vec<Flow>),
    /// Carries a UDP socket, and puts datagrams at the head of its queue. Those that are not for its port are dropped.
    /// Answered by [`Reply::Held`].
    Prepend(Unread),
    /// Gives the kernel packets that a ring caught, ICMP errors included, for flows that are or lately were this
    /// client's. Others are dropped. Answered by [`Reply::Done`].
    Reinject(Vec<Packet>),
    /// Carries a socket, and asks for [`Notice::Alone`] once no other process holds it. The agent keeps no
    /// descriptor. Answered by [`Reply::Done`].
    Watch {
        /// Repeated in the notice.
        ticket: u64,
        /// Whether it came over a Unix socket, where another copy may still be on its way.
        was_passed: bool,
    },
    /// Asks for the address and MTU of a lane's interface. Answered by [`Reply::Path`], to the broadcast address.
    Describe(LaneId),
    /// Has a lane take a class of frames from the host until it closes. Answered by [`Reply::Done`] or
    /// [`Reply::Denied`].
    Capture(LaneId, Class),
    /// Has the agent bind a port, and steer all that arrives for it to a lane, past the firewall. Answered by
    /// [`Reply::Reserved`] or [`Reply::Denied`].
    Reserve {
        /// The lane. The reservation ends when it closes.
        lane: LaneId,
        /// The port's protocol.
        protocol: Protocol,
        /// An address of this host, and the port or 0 for any.
        local: SocketAddr,
        /// Whether the lane gets even the datagrams that only the kernel can make sense of. TCP is always so.
        raw: bool,
    },
    /// Ends a reservation. Answered by [`Reply::Done`].
    Release(Protocol, SocketAddr),
    /// Asks the way for a flow from a reserved port. The agent notes the flow, and names it in a [`Notice::HandBack`]
    /// when the question must be asked again. Answered by [`Reply::Path`], or for a group by [`Reply::GroupPath`].
    Route(Flow),
    /// Forgets flows that [`Request::Route`] noted. Answered by [`Reply::Done`].
    Unroute(Vec<Flow>),
    /// Carries a UDP socket that has joined groups, and makes it a member: it gets a filter, which the client must take off
    /// in the end, and its latch counts all that enters it. [`Request::Regroup`] must follow. Answered by
    /// [`Reply::Subscribed`] or [`Reply::NeedLane`].
    Subscribe {
        /// Some groups that it may have joined, or `None` for any that the host has.
        groups: Option<Vec<IpAddr>>,
        /// The latch of this socket's flows, to be shared.
        latch: Option<u32>,
        /// The lanes to choose from, at most one for each interface.
        lanes: Vec<LaneId>,
    },
    /// Carries a member's socket, whose lane is to get copies of what it now wants of these groups, or of any. The first
    /// must cover all its groups, and another must follow each change. Answered by [`Reply::Done`].
    Regroup(Option<Vec<IpAddr>>),
    /// Forgets the member with this latch, which must be closed. Answered by [`Reply::Done`].
    Unsubscribe(LaneId, u32),
    /// As [`Request::Steer`], for what the socket sends to a group. The answer's options have the group's hop limit.
    Publish {
        /// The group and its port.
        group: SocketAddr,
        /// The index that `IP_MULTICAST_IF` was given, or zero, if the client knows. The kernel does not tell it.
        interface: Option<u32>,
        /// The latch of this socket's other flows.
        latch: Option<u32>,
        /// The lanes to choose from, at most one for each interface.
        lanes: Vec<LaneId>,
    },
    /// Asks what is attached. Answered by [`Reply::Interfaces`].
    Interfaces,
    /// Asks what has lately kept flows in the kernel with [`Reason::Policy`]. Answered by [`Reply::Objections`].
    Objections,
    /// Asks for the way to the agent's standby, for pipes or for connections that an earlier agent has frozen. Answered by
    /// [`Reply::Done`], which carries it.
    Standby,
}

/// Carries a socket whose agent has gone, and asks a standby to give the kernel what belongs in it. Answered by
/// [`Reply::Done`].
#[derive(Debug, Serialize, Deserialize)]
pub enum Rescue {
    /// The agent went before [`Reply::Frozen`]. With the options that the socket had before the request.
    BackOut(SavedOptions),
    /// As [`Request::Thaw`], with the options likewise.
    Thaw(SavedOptions, Box<Stranded>),
    /// As [`Request::Prepend`].
    Datagrams(Unread),
    /// Sends what a connection's pipe was left with, however small the socket's buffer.
    Flush(serde_bytes::ByteBuf),
}

/// A connection that is out of its socket.
#[derive(Debug, Serialize, Deserialize)]
pub struct Stranded {
    /// The index of the interface that it leaves by.
    pub interface: u32,
    /// As [`Reply::Frozen`] gave it.
    pub socket: SavedSocket,
    /// Its state.
    pub snapshot: Snapshot,
    /// As for [`Request::Thaw`].
    pub options: Options,
}

/// What the agent answers.
#[derive(Debug, Serialize, Deserialize)]
#[expect(clippy::large_enum_variant, reason = "a reply is made, sent and dropped, and never stored")]
pub enum Reply {
    /// The request was not carried out. This variant comes first in every release.
    Refused(Refusal),
    /// The client is admitted. Carries the socket for notices.
    Welcome {
        /// Why nothing can be accelerated just now, if so.
        obstacle: Option<Refusal>,
    },
    /// The request was carried out.
    Done,
    /// The flow leaves by an attached interface on which the client offered no lane.
    NeedLane {
        /// The index of that interface.
        interface: u32,
    },
    /// A new lane. Carries the descriptors that the grant describes, the group ring, the file for its checkpoints, and
    /// the way to the standby: a stream socket for [`Rescue`]s.
    Lane(Grant),
    /// The connection is the client's to run, once the next answer is [`Reply::Done`] or the agent has gone.
    Frozen {
        /// The connection.
        flow: Flow,
        /// Its way out.
        path: Path,
        /// Counts packets of the flow that could not be redirected.
        latch: u32,
        /// Its record among the lane's checkpoints.
        ticket: Ticket,
        /// What a standby would need to know of the socket.
        socket: SavedSocket,
        /// Its state.
        snapshot: Snapshot,
        /// The options that the socket had.
        options: Options,
    },
    /// The socket has a pipe. Carries that, and a Unix stream socket that leads to the other end.
    Piped {
        /// The connection.
        flow: Flow,
        /// Which way of the pipe it writes.
        is_second: bool,
        /// What the kernel counts as written beside the application's bytes.
        syn: u64,
        /// The options that the socket has.
        options: Options,
    },
    /// The UDP flow has a pipe. Carries what [`Reply::Piped`] does, and then the latches of this socket and of its peer.
    PipedDatagrams {
        /// The flow, with the local address that the route chose if the socket has none.
        flow: Flow,
        /// Which way of the pipe it writes.
        is_second: bool,
        /// Its way out.
        path: Path,
        /// The index of the interface that has its local address.
        interface: u32,
        /// If not, only the kernel may deliver to the socket.
        reads: bool,
        /// The options that the socket has.
        options: Options,
    },
    /// The UDP flow may use the lane.
    Steered {
        /// The flow, with the local address that the route chose if the socket has none.
        flow: Flow,
        /// Its way out.
        path: Path,
        /// While this latch is closed, the flow's datagrams go to the kernel.
        latch: u32,
        /// Whether arriving datagrams are steered.
        inbound: bool,
        /// For a group that loops back: the lane may send for as long as its count of changes is this.
        guard: Option<u32>,
        /// The options that the socket has.
        options: Options,
    },
    /// The socket is a member.
    Subscribed {
        /// The index of its lane's interface.
        interface: u32,
        /// It is closed.
        latch: u32,
        /// The options that the socket has.
        options: Options,
    },
    /// The datagrams are in place. The socket has counted so many arrivals as dropped, which were only held back.
    Held(u32),
    /// The way that was asked for.
    Path(Path),
    /// The same, for as long as the lane's count of changes is this.
    GroupPath(Path, u32),
    /// The port is the lane's. Unless it is raw, this carries its socket, which gets what the latch counts.
    Reserved {
        /// Its address.
        local: SocketAddr,
        /// While this latch is closed, the port's datagrams go to the kernel.
        latch: u32,
    },
    /// The client may not have the port or the frames.
    Denied(Denial),
    /// The attached interfaces.
    Interfaces(Vec<Attached>),
    /// Flows, each with the name of the rule or the like that is in its way.
    Objections(Vec<(Flow, String)>),
}

/// Why a client may not have a port or a class of frames.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum Denial {
    /// It is for root and the agent's own user.
    #[error("only root may take these frames from the host; run as root, or use a port from 1024 or EtherType 0x88b5")]
    Privilege,
    /// A socket or another lane has it.
    #[error("a socket or another lane has these frames; stop that program, or choose another port or filter")]
    Taken,
    /// The address is not one of this host's.
    #[error("the address is a wildcard, link-local or not this host's; name one that `ip address` lists")]
    Address,
}

/// A reason, with whatever the agent can add to it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Refusal {
    /// The reason.
    pub reason: Reason,
    /// The interface or the system's error, for people. May be empty.
    pub detail: String,
}

impl From<Reason> for Refusal {
    fn from(reason: Reason) -> Self {
        Self { reason, detail: String::new() }
    }
}

impl std::fmt::Display for Refusal {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.reason.explain(&self.detail))
    }
}

/// What the agent says unasked.
#[derive(Debug, Serialize, Deserialize)]
pub enum Notice {
    /// These flows must be handed back.
    HandBack {
        /// The flows.
        flows: Vec<Flow>,
        /// Why.
        reason: Reason,
    },
    /// The host's policy leaves this member's lane none of its datagrams.
    Unfit {
        /// Its lane.
        lane: LaneId,
        /// Its latch.
        latch: u32,
        /// Why.
        refusal: Refusal,
    },
    /// Hand back every flow on this interface and close its lanes: it has gone, or must be attached anew.
    Detach {
        /// The index of the interface.
        interface: u32,
    },
    /// The agent is stopping: hand back every flow and hang up.
    Stopping,
    /// No other process holds the socket of this [`Request::Watch`].
    Alone {
        /// The request's ticket.
        ticket: u64,
    },
}
