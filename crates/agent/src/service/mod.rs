//! All that the agent knows, and what it does when a client speaks or dies.

mod changes;
mod claims;
mod greeting;
mod groups;
mod lanes;
mod pipes;
mod tcp;
mod udp;

use std::collections::HashMap;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Instant;

use rustix::net::sockopt::{socket_peercred, socket_type};
use sidelane_control::{Error, Notice, Reply, Request};
use sidelane_flow::{Flow, Mode, Reason};
use sidelane_linux::foreign::Foreign;
use sidelane_linux::routing::LOOPBACK;
use slotmap::SlotMap;

use crate::attachment::Terms;
use crate::chores::Chores;
use crate::client::{Client, ClientId, Message, Stage, is_unix_stream};
use crate::config::Config;
use crate::error::Refused;
use crate::flows::{Flows, Kind, Place, Reservation};
use crate::groups::{Driver, Roll};
use crate::holders::Family;
use crate::host::Host;
use crate::interfaces::Interfaces;
use crate::news::{Mailbox, News};
use crate::oversight::Oversight;
use crate::pairs::Pairs;
use crate::prepend::Prepender;
use crate::process::{Log, has_room_for};
use crate::standby::Standby;
use crate::watcher::{Watch, Watcher};

/// The token in the epoll set of the questions about groups.
pub(crate) const QUESTIONS: u64 = 6;
/// The most messages of one client that are served before the others have their turn.
const TURN: usize = 32;

/// The most open watches of one client.
const MOST_WATCHES: usize = 65_536;

pub(crate) struct Service {
    host: Host,
    /// The only interfaces that may be used, unless empty.
    named: Vec<String>,
    mode: Option<Mode>,
    interfaces: Interfaces,
    clients: SlotMap<ClientId, Client>,
    /// Clients that may have messages which the epoll set will not report.
    unfinished: Vec<ClientId>,
    flows: Flows,
    pairs: Pairs,
    reservations: HashMap<Flow, Reservation>,
    watcher: Watcher,
    roll: Roll,
    driver: Driver,
    prepender: Prepender,
    standby: Standby,
    oversight: Oversight,
    chores: Chores,
    stopping: bool,
    poller: Arc<OwnedFd>,
    log: Log,
}

impl Service {
    pub fn new(
        host: Host,
        Config { interfaces: named, mode, tuning, .. }: Config,
        standby: Standby,
        poller: Arc<OwnedFd>,
        mailbox: Mailbox,
        log: Log,
    ) -> Self {
        let terms = Terms { tuning, namespace: host.namespace, log };
        Self {
            host,
            named,
            mode,
            interfaces: Interfaces::new(mailbox.clone(), terms),
            clients: SlotMap::default(),
            unfinished: Vec::new(),
            flows: Flows::default(),
            pairs: Pairs::default(),
            reservations: HashMap::new(),
            watcher: Watcher::new(mailbox.clone()),
            roll: Roll::default(),
            driver: Driver::new(mailbox),
            prepender: Prepender::default(),
            standby,
            oversight: Oversight::new(tuning.ignores_policy, log),
            chores: Chores::new(),
            stopping: false,
            poller,
            log,
        }
    }

    pub fn has_clients(&self) -> bool {
        !self.clients.is_empty()
    }

    pub fn has_lanes(&self) -> bool {
        self.clients.values().any(|client| !client.lanes.is_empty())
    }

    pub fn has_flows(&self) -> bool {
        self.flows.len() + self.roll.len() > 0
    }

    pub fn admit(&mut self, socket: OwnedFd, family: Option<Family>) {
        let user = socket_peercred(&socket).map_or(u32::MAX, |peer| peer.uid.as_raw());
        self.admit_as(socket, family, user);
    }

    fn admit_as(&mut self, socket: OwnedFd, family: Option<Family>, user: u32) {
        let id = self.clients.insert_with_key(|id| Client::new(id, socket, family, user, self.poller.clone()));
        if self.clients[id].listen().is_err() {
            self.dismiss(id);
        }
    }

    /// Gives a client its turn.
    pub fn serve(&mut self, id: ClientId, hung_up: bool) {
        let Some(client) = self.clients.get_mut(id) else { return };
        if hung_up && client.stage == Stage::Waiting {
            return self.dismiss(id);
        }
        client.flush();
        for served in 1..=TURN {
            let Some(client) = self.clients.get_mut(id) else { return };
            match client.receive() {
                Ok(None) => break,
                Ok(Some(Message::Hello(hello))) => self.greet(id, hello),
                Ok(Some(Message::Request(request, fds))) => self.answer(id, request, fds),
                Err(Error::Descriptors) => client.reply(&Reply::Refused(Reason::NoDescriptors.into()), &[]),
                Err(Error::Malformed) => return self.turn_away(id, Refused::misuse("the message was malformed")),
                // The epoll set goes on reporting the hang-up, so the other clients have their turns in between.
                Err(Error::Closed) if self.finish_connections(id, TURN) == TURN => return,
                Err(_) => return self.dismiss(id),
            }
            if served == TURN && !self.unfinished.contains(&id) {
                self.unfinished.push(id);
            }
        }
        if self.clients.get_mut(id).is_some_and(|client| client.listen().is_err()) {
            self.dismiss(id);
        }
    }

    /// Every descriptor that is not kept is closed before the reply, so that the client's own close is the last.
    fn answer(&mut self, id: ClientId, request: Request, fds: Vec<Foreign>) {
        let socket = <[Foreign; 1]>::try_from(fds).map(|[socket]| socket);
        let socket = socket.map_err(|_| Refused::misuse("the request must carry one descriptor"));
        let mut granted = Vec::new();
        let outcome = match request {
            Request::Fork => return socket.map_or((), |socket| self.admit_child(id, &socket)),
            Request::OpenLane { interface } => match socket {
                Ok(socket) => self.send_lane(id, interface, socket),
                Err(_) => self.open_lane(id, interface, &mut granted),
            },
            Request::CloseLane(lane) => self.close_lane(id, lane),
            Request::Freeze { lanes } => socket.and_then(|socket| self.freeze(id, socket, &lanes)),
            Request::Thaw { flow, snapshot, options } => self.thaw(id, &flow, &snapshot, &options),
            Request::Abandon(flow) => self.abandon(id, &flow),
            Request::Pipe => socket.and_then(|socket| self.pipe(id, socket, &mut granted)),
            Request::PipeDatagrams { remote, is_filtered, sends } => {
                socket.and_then(|socket| self.pipe_datagrams(id, &socket, (remote, is_filtered, sends), &mut granted))
            }
            Request::LeavePipe(flow) => Ok(self.leave_pipe(id, &flow)),
            Request::Unpipe => socket.and_then(|socket| self.unpipe(&socket)),
            Request::Steer { remote, inbound, latch, lanes } => {
                socket.and_then(|socket| self.steer(id, &socket, remote, inbound, latch, &lanes))
            }
            Request::Subscribe { groups, latch, lanes } => {
                socket.and_then(|socket| self.subscribe(id, &socket, groups, (latch, &lanes)))
            }
            Request::Regroup(groups) => socket.and_then(|socket| self.regroup(id, &socket, groups)),
            Request::Unsubscribe(lane, latch) => Ok(self.unsubscribe(id, lane, latch)),
            Request::Publish { group, interface, latch, lanes } => {
                socket.and_then(|socket| self.publish(id, &socket, group, interface, latch, &lanes))
            }
            Request::Unsteer(flows) => Ok(self.unsteer(id, &flows)),
            Request::Prepend(unread) => socket.and_then(|socket| self.prepend(id, &socket, unread)),
            Request::Reinject(packets) => Ok(self.reinject(id, packets)),
            Request::Watch { ticket, was_passed } => {
                socket.and_then(|socket| self.watch(id, socket, ticket, was_passed))
            }
            Request::Describe(lane) => self.describe(id, lane),
            Request::Capture(lane, class) => self.capture(id, lane, class),
            Request::Reserve { lane, protocol, local, raw } => {
                self.reserve(id, lane, (protocol, local), raw, &mut granted)
            }
            Request::Release(protocol, local) => Ok(self.release(id, protocol, local)),
            Request::Route(flow) => self.route(id, flow),
            Request::Interfaces => Ok(Reply::Interfaces(self.interfaces.attached())),
            Request::Objections => Ok(Reply::Objections(self.oversight.objections())),
            Request::Standby => {
                self.standby.entrance(None).map(|entrance| granted.push(entrance)).map(|()| Reply::Done)
            }
            Request::Unroute(flows) => Ok(self.unroute(id, &flows)),
        };
        let reply = outcome.unwrap_or_else(|Refused(refusal)| Reply::Refused(refusal));
        self.clients[id].reply(&reply, &granted.iter().map(AsFd::as_fd).collect::<Vec<_>>());
    }

    /// A child that is not admitted finds its socket closed.
    fn admit_child(&mut self, parent: ClientId, socket: &Foreign) {
        if is_unix_stream(socket)
            && let Ok(socket) = socket.as_fd().try_clone_to_owned()
            && has_room_for(&socket)
        {
            self.admit_as(socket, self.clients[parent].family, self.clients[parent].user);
        }
    }

    fn watch(&mut self, id: ClientId, socket: Foreign, ticket: u64, was_passed: bool) -> Result<Reply, Refused> {
        socket_type(&socket).map_err(|_| Refused::misuse("the descriptor is not a socket"))?;
        let inode = rustix::fs::fstat(&socket)?.st_ino;
        drop(socket);
        let client = &mut self.clients[id];
        let family = client.family.ok_or_else(|| Refused::new(Reason::Forked, "the agent cannot see this process"))?;
        if client.watches >= MOST_WATCHES || client.ignores_notices() {
            return Err(Refused::new(Reason::Forked, "too many sockets are watched"));
        }
        let watch = Watch { client: id, family, ticket, inode, was_passed };
        self.watcher.watch(watch).map_err(|error| Refused::new(Reason::NoMemory, error))?;
        client.watches += 1;
        Ok(Reply::Done)
    }

    pub fn hear(&mut self, news: News) {
        match news {
            News::Attached(index, outcome) => {
                if let Ok(attachment) = &outcome {
                    self.host.policy.trust(attachment.interface.program_ids());
                    self.standby.entrust(index, attachment.interface.muter_fds().unwrap_or_default());
                }
                self.interfaces.settle(index, outcome);
                // The link may have changed meanwhile.
                self.review_links();
                self.welcome_the_waiting();
            }
            News::Loaded(outcome) => self.hear_of_loading(outcome),
            News::Hooked(index, outcome) => self.driver.note_hooked(index, outcome),
            News::Alone(id, ticket) => {
                if let Some(client) = self.clients.get_mut(id) {
                    client.watches -= 1;
                    client.notify(&Notice::Alone { ticket });
                }
            }
        }
    }

    /// Ends a flow's steering, and frees its latch if no other flow uses it.
    fn vacate(&mut self, id: ClientId, flow: &Flow, place: Option<Place>) {
        let interface = place.map_or(LOOPBACK, |place| place.lane.interface);
        self.clients[id].former_flows.insert(*flow, interface, Instant::now());
        let Some(place) = place else { return };
        self.interfaces.wish_rule(place.lane.interface, flow, false);
        if let Some(interface) = self.interfaces.get(place.lane.interface) {
            interface.unsteer(flow);
        }
        self.leave_place(place);
    }

    /// Frees a latch, unless something else uses it.
    fn leave_place(&mut self, place: Place) {
        if self.flows.release(place)
            && let Some(interface) = self.interfaces.get(place.lane.interface)
        {
            interface.free_latch(place.latch);
        }
    }

    fn turn_away(&mut self, id: ClientId, Refused(refusal): Refused) {
        self.clients[id].reply(&Reply::Refused(refusal), &[]);
        self.dismiss(id);
    }

    /// Hangs up on a client and takes back all that it held. If it lives, its connections stay frozen for the standby to
    /// thaw, since their checkpoints may still change.
    fn dismiss(&mut self, id: ClientId) {
        if self.clients.get(id).is_some_and(|client| !client.is_waiting()) {
            self.finish_connections(id, usize::MAX);
        }
        self.part_from(id);
        let mut connections = 0;
        for flow in self.flows.select(|promoted| promoted.client == id) {
            if let Ok(connection) = self.take_frozen(id, &flow) {
                self.leave_frozen(id, connection);
                connections += 1;
            } else if let Some(promoted) = self.flows.remove(&flow, id) {
                self.vacate(id, &flow, promoted.place);
                if let Kind::Routed = promoted.kind {
                    self.interfaces.wish_rule(promoted.way.path.interface, &flow, false);
                }
            }
        }
        if connections > 0 {
            self.log.say(format_args!("a client did not hand back; connections left to the standby: {connections}"));
        }
        let Some(client) = self.clients.remove(id) else { return };
        self.release_lanes(|lane| client.lanes.contains(&lane));
        for lane in &client.lanes {
            if let Some(interface) = self.interfaces.get(lane.interface) {
                interface.close_lane(lane.number);
            }
        }
        if client.watches > 0 {
            self.watcher.forget(id);
        }
        client.hang_up();
    }

    /// Tells every client to hand back, and takes no more flows.
    pub fn begin_to_stop(&mut self) {
        self.stopping = true;
        self.clients.values_mut().for_each(|client| client.notify(&Notice::Stopping));
        self.welcome_the_waiting();
    }

    /// Dismisses every client and detaches every interface.
    pub fn close(&mut self) {
        let leaves_flows = self.has_flows();
        self.clients.keys().collect::<Vec<_>>().into_iter().for_each(|id| self.dismiss(id));
        self.interfaces.indices().for_each(|index| self.standby.entrust(index, Vec::new()));
        if leaves_flows {
            self.standby.hand_over();
        }
        self.driver.clear();
        self.interfaces.clear();
    }
}
