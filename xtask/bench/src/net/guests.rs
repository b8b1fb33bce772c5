//! A daemon with many guests, which pass a fixed number of frames around.

use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use rig::Daemon;
use rig::net::{Forwarder, Station};

use super::huge_pages::Reservation;
use crate::cpus::{Lane, deal, total_rate};
use crate::pairs::Schedule;
use crate::{Bench, start_on};

/// The frames on their way for each guest of a chain. Eight guests' worth fits in one ring.
pub(crate) const PER_GUEST: usize = 128;

/// After a run, the frames are taken to have all come to rest once none has arrived for this long.
const QUIET: Duration = Duration::from_millis(2);

pub(crate) struct Guests {
    /// By number. Guest `n` is on lane `n`, round and round.
    guests: Vec<Forwarder>,
    lanes: Vec<Lane>,
    pub(crate) daemon: Daemon,
    _pages: Reservation,
}

impl Guests {
    /// The topology of a switch with a port for each of `guests`.
    pub(crate) fn switch(name: &str, lanes: &[Lane], guests: Range<usize>) -> String {
        let port = |n: usize| {
            let (core, mac) = (lanes[n % lanes.len()].core, Forwarder::address(n));
            let keys =
                format!("switch = '{name}', socket = 'p{n}', cores = [{core}], macs = ['{mac}']");
            format!("port.p{n} = {{ kind = 'vhost-user', {keys} }}\n")
        };
        format!("switch.{name} = {{}}\n{}", guests.map(port).collect::<String>())
    }

    /// Runs a `topology` of such switches, and attaches a guest that sends each of `frame_lens`.
    pub(crate) fn attach(
        daemon: Daemon,
        lanes: &[Lane],
        topology: &str,
        frame_lens: impl IntoIterator<Item = u16>,
    ) -> Result<Self> {
        let (_pages, cores) = (Reservation::new()?, lanes.iter().map(|lane| lane.core));
        let daemon = start_on(daemon, &cores.collect::<Vec<_>>(), topology)?;
        let attach = |(n, len)| {
            let station = Station::sending(len, &daemon.path(format!("p{n}")), false, true)?;
            Ok(Forwarder::new(station, n))
        };
        let guests = frame_lens.into_iter().enumerate().map(attach).collect::<Result<_>>()?;
        Ok(Self { guests, lanes: lanes.into(), daemon, _pages })
    }

    pub(crate) fn on_one_switch(
        bench: &Bench,
        lanes: &[Lane],
        frame_lens: Vec<u16>,
    ) -> Result<Self> {
        let topology = Self::switch("br0", lanes, 0..frame_lens.len());
        Self::attach(Daemon::new(&bench.daemon)?, lanes, &topology, frame_lens)
    }

    /// Each of `chain` sends to the next, the last to the first, and starts with `frames`. Returns
    /// what all of them receive in a second.
    pub(crate) fn around(
        &mut self,
        chain: Range<usize>,
        frames: usize,
        schedule: Schedule,
    ) -> Result<f64> {
        for (n, next) in chain.clone().zip(chain.clone().cycle().skip(1)) {
            self.guests[n].aim(next..next + 1, frames);
        }
        self.run(|n| chain.contains(&n), |_| true, schedule)
    }

    /// `tester` sends `frames` to `guests` in turn, who send them back. Returns what it receives in
    /// a second.
    pub(crate) fn out_and_back(
        &mut self,
        tester: usize,
        guests: Range<usize>,
        frames: usize,
        schedule: Schedule,
    ) -> Result<f64> {
        self.guests[tester].aim(guests.clone(), frames);
        self.guests[guests.clone()].iter_mut().for_each(|guest| guest.aim(tester..tester + 1, 0));
        self.run(|n| n == tester || guests.contains(&n), |n| n == tester, schedule)
    }

    fn run(
        &mut self,
        is_busy: impl Fn(usize) -> bool,
        counts: impl Fn(usize) -> bool + Sync,
        schedule: Schedule,
    ) -> Result<f64> {
        let mut hands = deal(&self.lanes, self.guests.iter_mut().enumerate());
        hands.iter_mut().for_each(|(_, hand)| hand.retain(|&(n, _)| is_busy(n)));
        hands.retain(|(_, hand)| !hand.is_empty());
        let rate = total_rate(hands, |mut hand| {
            let mut forward = |length| {
                let (start, mut received) = (Instant::now(), 0);
                while start.elapsed() < length {
                    for _ in 0..16_usize.div_ceil(hand.len()) {
                        for (n, guest) in &mut hand {
                            received += guest.forward()? * usize::from(counts(*n));
                        }
                    }
                }
                anyhow::Ok(received as f64 / start.elapsed().as_secs_f64())
            };
            let rate = forward(schedule.warmup).and_then(|_| forward(schedule.length))?;
            let mut last = Instant::now();
            while last.elapsed() < QUIET {
                if hand.iter_mut().map(|(_, guest)| guest.discard()).sum::<usize>() > 0 {
                    last = Instant::now();
                }
            }
            Ok(rate)
        })?;
        ensure!(rate > 0.0, "the frames have stopped going round");
        Ok(rate)
    }
}
