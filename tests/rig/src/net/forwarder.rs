//! A guest that sends a frame on for each that it receives, as testpmd does in a chain.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Result, ensure};

use super::generator::{BURST, Station, mac};
use super::ring::SIZE;

/// A station with a number, up to 254, which gives it its address.
pub struct Forwarder {
    station: Station,
    number: usize,
    /// The stations that it sends to, a burst to each in turn, and the next of them.
    targets: Range<usize>,
    next: usize,
    /// The frames that it has yet to send.
    owed: usize,
}

impl Forwarder {
    /// Starts a forwarder, which sends nothing until it is aimed.
    pub fn new(station: Station, number: usize) -> Self {
        Self { station, number, targets: 0..0, next: 0, owed: 0 }
    }

    /// The address of the forwarder with this number, as a topology spells it.
    pub fn address(number: usize) -> String {
        let octets = mac(number, 0).to_le_bytes();
        octets[..6].iter().map(|octet| format!("{octet:02x}")).collect::<Vec<_>>().join(":")
    }

    /// Has it send to `targets` from now on, starting with `frames` of its own.
    pub fn aim(&mut self, targets: Range<usize>, frames: usize) {
        (self.next, self.targets, self.owed) = (targets.start, targets, frames);
    }

    /// Receives a burst and sends one. Returns how many frames it has received.
    pub fn forward(&mut self) -> Result<usize> {
        let (Station { receive, transmit, kick, .. }, own) =
            (&mut self.station, mac(self.number, 0));
        let mut strays = 0;
        let received = receive.take(BURST, |buffer| {
            strays += usize::from(buffer.frame[0].load(Relaxed) & 0xffff != own);
        });
        ensure!(strays == 0, "{strays} frames came to the wrong station");
        if received > 0 {
            receive.offer(received, |_| {});
            self.owed += received;
        }
        if transmit.room() < BURST {
            transmit.take(SIZE, |_| {});
        }
        let count = self.owed.min(BURST).min(transmit.room());
        if count > 0 {
            let to = mac(self.next, 0);
            transmit.offer(count, |buffer| buffer.address(to, own));
            self.owed -= count;
            self.next =
                if self.next + 1 < self.targets.end { self.next + 1 } else { self.targets.start };
        }
        if transmit.must_kick() {
            // A switch that has taken everything is not to be woken for nothing.
            transmit.take(SIZE, |_| {});
            if transmit.must_kick() {
                kick.write(1)?;
            }
        }
        Ok(received)
    }

    /// Drops what it has received, and returns how many frames that was.
    pub fn discard(&mut self) -> usize {
        let received = self.station.receive.take(SIZE, |_| {});
        self.station.receive.offer(received, |_| {});
        received
    }
}
