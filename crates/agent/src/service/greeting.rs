//! From a client's hello to its welcome.

use sidelane_control::{Attached, Hello, Reply};
use sidelane_flow::Reason;
use sidelane_linux::routing::{LOOPBACK, Link, LinkKind};

use super::Service;
use crate::client::{Client, ClientId, Stage};
use crate::error::Refused;
use crate::modes::Wish;

/// The most interfaces that a client may name.
const MOST_NAMED: usize = 256;

impl Service {
    /// Begins to attach the interfaces that the agent was started with.
    pub fn attach_named(&mut self) {
        for link in self.host.routing.links().unwrap_or_default() {
            if self.named.contains(&link.name)
                && let Err(Refused(refusal)) = self.interfaces.demand(&link, self.wish(None, &link))
                && refusal.reason != Reason::Attaching
            {
                self.log.say(format_args!("cannot attach: {refusal}"));
            }
        }
    }

    pub(super) fn greet(&mut self, id: ClientId, hello: Option<Hello>) {
        match hello {
            None => self.turn_away(id, Reason::AgentVersion.into()),
            Some(hello) if hello.interfaces.len().max(hello.excluded.len()) > MOST_NAMED => {
                self.turn_away(id, Refused::misuse("too many interfaces"));
            }
            Some(Hello { interfaces, excluded, mode, .. }) => {
                let client = &mut self.clients[id];
                (client.stage, client.interfaces, client.excluded) = (Stage::Waiting, interfaces, excluded);
                client.mode = mode;
                self.reconsider_modes(id);
                self.try_to_welcome(id);
            }
        }
    }

    /// Has the interfaces that nobody else uses or names attached anew, where a new client asks for another mode.
    fn reconsider_modes(&mut self, id: ClientId) {
        for Attached { interface, .. } in self.interfaces.attached() {
            let Some(link) = self.host.routing.link(interface).cloned() else { continue };
            let has_claim = |client: &Client| {
                client.interfaces.contains(&link.name) || client.lanes.iter().any(|lane| lane.interface == interface)
            };
            let wish = self.wish(Some(id), &link);
            if wish != Wish::default()
                && self.may_use(id, &link).is_ok()
                && !self.clients.iter().any(|(other, client)| other != id && has_claim(client))
            {
                self.interfaces.reconsider(&link, wish);
            }
        }
    }

    pub(super) fn welcome_the_waiting(&mut self) {
        let waiting = self.clients.iter().filter(|(_, client)| client.stage == Stage::Waiting);
        for id in waiting.map(|(id, _)| id).collect::<Vec<_>>() {
            self.try_to_welcome(id);
            self.unfinished.push(id);
        }
    }

    fn try_to_welcome(&mut self, id: ClientId) {
        if self.stopping {
            return self.turn_away(id, Reason::AgentGone.into());
        }
        let obstacle = match self.prepare_interfaces(id).and_then(|()| self.host.check_loopback()) {
            Err(Refused(refusal)) if refusal.reason == Reason::Attaching => return,
            outcome => outcome.err().map(|Refused(refusal)| refusal),
        };
        if let Err(errno) = self.clients[id].welcome(&Reply::Welcome { obstacle }) {
            self.turn_away(id, errno.into());
        }
    }

    /// Succeeds if the client has an interface to use. While any that it named is on its way, the reason says so.
    fn prepare_interfaces(&mut self, id: ClientId) -> Result<(), Refused> {
        let links = self.host.routing.links()?;
        let names = self.clients[id].interfaces.clone();
        if names.is_empty() {
            // A link that native XDP has just reset is about to come up.
            let is_up = |link: &Link| link.up || self.interfaces.may_be_resetting(link.index);
            let is_allowed = |link: &Link| match link.index {
                LOOPBACK => !self.clients[id].excluded.contains(&link.name),
                _ => link.kind != LinkKind::Other && self.may_use(id, link).is_ok(),
            };
            let is_usable = |link: &Link| is_up(link) && is_allowed(link);
            return if links.iter().any(is_usable) { Ok(()) } else { Err(Reason::NoInterface.into()) };
        }
        let attach = |name: &String| {
            let link = links.iter().find(|link| link.name == *name);
            let link = link.ok_or_else(|| Refused::new(Reason::UnknownInterface, name))?;
            // Pipes need nothing attached.
            if link.index == LOOPBACK {
                return Ok(());
            }
            self.may_use(id, link)?;
            self.interfaces.demand(link, self.wish(Some(id), link)).map(drop)
        };
        let outcomes: Vec<_> = names.iter().map(attach).collect();
        let rank = |outcome: &Result<(), Refused>| match outcome {
            Err(Refused(refusal)) if refusal.reason == Reason::Attaching => 0,
            Ok(()) => 1,
            Err(_) => 2,
        };
        outcomes.into_iter().min_by_key(rank).unwrap_or(Ok(()))
    }
}
