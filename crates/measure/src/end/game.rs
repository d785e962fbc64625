//! Ping and pong, the same on every level.

use std::io;
use std::time::{Duration, Instant};

use super::player::{Channel, Player};
use crate::control::{Answer, PATIENCE};
use crate::orders::{Outcome, Role};
use crate::pace;
use crate::plan::{Burst, MAX_SIZE, Payload, Protocol};

const WARM_UP: Duration = Duration::from_millis(10);
/// However slow they are, a burst has enough exchanges that the packets which fetch the counters hardly count.
const LEAST_WARM_UP: u64 = 32;

fn pong(payload: Payload, mut channel: impl Channel) -> io::Result<()> {
    let mut spare = [0; MAX_SIZE];
    loop {
        channel.answer(payload, &mut spare)?;
    }
}

fn ping(player: &mut Player, channel: impl Channel) -> io::Result<()> {
    let turn = player.orders.turn;
    let message = std::array::from_fn(|index| index as u8);
    let mut pinger = Pinger { channel, message, payload: turn.payload, is_stream: turn.protocol == Protocol::Tcp };
    pinger.settle()?;
    player.ready()?;

    let origin = Instant::now();
    let now = || origin.elapsed().as_nanos() as u64;
    while let Some(burst) = player.site.next::<Burst>(2 * PATIENCE)? {
        let size = usize::from(burst.size).min(MAX_SIZE);
        let warm_up = Burst { duration: WARM_UP, rate: None, ..burst };
        let mut warm_up = pace::run(&warm_up, now, || pinger.exchange(size))?.answered;
        while warm_up < LEAST_WARM_UP && pinger.exchange(size)? {
            warm_up += 1;
        }
        let tally = pace::run(&burst, now, || pinger.exchange(size))?;
        if tally.answered == 0 {
            return Err(io::Error::other("no message was answered; is the path's MTU too small for it?"));
        }
        player.site.send(&Answer::Ok(Outcome { tally, warm_up }))?;
    }
    Ok(())
}

struct Pinger<C> {
    channel: C,
    message: [u8; MAX_SIZE],
    payload: Payload,
    is_stream: bool,
}

impl<C: Channel> Pinger<C> {
    /// Attaching may pause the link, so the first messages may be lost.
    fn settle(&mut self) -> io::Result<()> {
        let started = Instant::now();
        while started.elapsed() < PATIENCE / 2 {
            if self.exchange(1)? {
                return Ok(());
            }
        }
        let advice = "no message was answered; a firewall may drop them, and raw frames do not cross a router";
        Err(io::Error::other(advice))
    }

    /// Returns whether the reply came.
    #[inline]
    fn exchange(&mut self, size: usize) -> io::Result<bool> {
        self.message[0] = self.message[0].wrapping_add(1);
        let (mut awaited, mut is_answered, mut is_wrong) = (&self.message[..size], false, false);
        self.channel.send(awaited)?;
        while !is_answered {
            let look = |bytes: &[u8]| match awaited.split_at_checked(bytes.len()) {
                Some((part, rest)) if self.payload == Payload::Unread || part == bytes => {
                    is_answered |= rest.is_empty();
                    awaited = if self.is_stream { rest } else { awaited };
                }
                // A datagram that differs answers a message that was given up for lost.
                _ => is_wrong = self.is_stream,
            };
            if !self.channel.receive(look)? {
                return Ok(false);
            }
            if is_wrong {
                return Err(io::Error::other("a reply differs from its message"));
            }
        }
        Ok(true)
    }
}

/// Pings or pongs, as the player's orders say.
pub(super) fn play(player: &mut Player, channel: impl Channel) -> io::Result<()> {
    match player.orders.role {
        Role::Ping => ping(player, channel),
        Role::Pong => pong(player.orders.turn.payload, channel),
    }
}
