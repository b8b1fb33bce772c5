//! Random traffic and random changes, against a switch that takes one frame at a time.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use fastrand::Rng;
use vswitch::{PortConfig, Reason, Switch, SwitchConfig};

use crate::fixture::{BROADCAST, Host, address, frame, mac, tagged};

const PORTS: usize = 6;
const AGEING: u64 = 5;
const SPANNING_TREE: [u8; 6] = [0x01, 0x80, 0xc2, 0, 0, 0];

/// A port's own static address is `mac(100 + port)`. The last port mirrors the first.
#[derive(Clone, Debug, Default)]
struct Settings {
    vlan: Option<u16>,
    trunk: Vec<u16>,
    has_static: bool,
    locked: bool,
    isolated: bool,
    down: bool,
    small: bool,
    detached: bool,
}

fn static_number(port: usize) -> u32 {
    100 + u32::try_from(port).unwrap()
}

impl Settings {
    fn random(random: &mut Rng) -> Self {
        let mut rarely = || random.u8(..7) == 0;
        let (locked, isolated, down, small, detached) =
            (rarely(), rarely() || rarely(), rarely(), rarely(), rarely());
        let (vlan, trunk) = match random.u8(..7) {
            0 | 1 => (None, vec![]),
            2 => (Some(random.u16(1..3)), vec![]),
            3 => (None, vec![1, 2]),
            4 => (None, vec![0, 1]),
            5 => (Some(1), vec![2]),
            _ => (Some(1), vec![]),
        };
        Self {
            vlan,
            trunk,
            has_static: locked || random.bool(),
            locked,
            isolated,
            down,
            small,
            detached,
        }
    }

    fn config(&self, port: usize) -> PortConfig {
        let config = PortConfig::new()
            .trunk(self.trunk.clone())
            .macs(self.has_static.then(|| address(static_number(port))))
            .locked(self.locked)
            .isolated(self.isolated)
            .up(!self.down)
            .mtu(self.mtu().try_into().unwrap());
        self.vlan.into_iter().fold(config, PortConfig::vlan)
    }

    fn mtu(&self) -> usize {
        if self.small { 100 } else { 1500 }
    }

    fn knows_tags(&self) -> bool {
        self.vlan.is_some() || !self.trunk.is_empty()
    }

    fn untagged(&self) -> Option<u16> {
        self.vlan.or((self.trunk.is_empty() || self.trunk.contains(&0)).then_some(0))
    }

    fn carries(&self, vlan: u16) -> bool {
        self.untagged() == Some(vlan) || self.trunk.contains(&vlan)
    }
}

#[derive(Default)]
struct Model {
    ports: Vec<Settings>,
    learned: HashMap<([u8; 6], u16), (usize, u64)>,
    second: u64,
    out: [Vec<Vec<u8>>; PORTS + 1],
    drops: HashMap<(usize, Reason), u64>,
}

fn has_tag(frame: &[u8]) -> bool {
    frame[12..14] == [0x81, 0]
}

fn payload_len(frame: &[u8]) -> usize {
    frame.len() - if has_tag(frame) { 18 } else { 14 }
}

impl Model {
    fn owner(&self, address: [u8; 6], vlan: u16) -> Option<usize> {
        (0..PORTS).find(|&port| {
            let settings = &self.ports[port];
            settings.has_static && mac(static_number(port)) == address && settings.carries(vlan)
        })
    }

    fn configure(&mut self, port: usize, settings: Settings) {
        self.ports[port] = settings;
        for (key @ (address, vlan), (at, _)) in self.learned.clone() {
            let (settings, owner) = (&self.ports[at], self.owner(address, vlan));
            if !settings.carries(vlan) || owner.map_or(settings.locked, |owner| owner != at) {
                self.learned.remove(&key);
            }
        }
    }

    fn send(&mut self, from: usize, frame: &[u8]) {
        if let Err(reason) = self.forward(from, frame.to_vec()) {
            *self.drops.entry((from, reason)).or_default() += 1;
        }
    }

    fn forward(&mut self, from: usize, mut frame: Vec<u8>) -> Result<(), Reason> {
        let sender = self.ports[from].clone();
        let unless = |holds: bool, reason| if holds { Ok(()) } else { Err(reason) };
        unless(!sender.down, Reason::Down)?;
        let mut tag = 0;
        if sender.knows_tags() && has_tag(&frame) {
            tag = u16::from_be_bytes([frame[14], frame[15]]);
            frame.drain(12..16);
        }
        match tag & 0xfff {
            0 => tag |= sender.untagged().ok_or(Reason::Vlan)?,
            vlan => unless(sender.trunk.contains(&vlan), Reason::Vlan)?,
        }
        unless(payload_len(&frame) <= sender.mtu(), Reason::TooBig)?;
        let (to, source, vlan) =
            (frame[..6].try_into().unwrap(), frame[6..12].try_into().unwrap(), tag & 0xfff);
        unless(source != BROADCAST, Reason::BadSource)?;
        unless(
            self.owner(source, vlan).map_or(!sender.locked, |owner| owner == from),
            Reason::Spoofed,
        )?;
        self.learned.insert((source, vlan), (from, self.second));

        let receivers = self.receivers(from, to, vlan);
        if from == 0 || receivers.as_ref().is_ok_and(|ports| ports.contains(&0)) {
            self.out[PORTS].push(if vlan == 0 { frame.clone() } else { tagged(&frame, tag) });
        }
        for port in receivers? {
            let receiver = &self.ports[port];
            let outcome = match receiver.untagged() == Some(vlan) {
                _ if receiver.down || receiver.detached => Err(Reason::Down),
                _ if payload_len(&frame) > receiver.mtu() => Err(Reason::TooBig),
                true if has_tag(&frame) && receiver.knows_tags() => Err(Reason::Vlan),
                true => Ok(frame.clone()),
                false => Ok(tagged(&frame, tag)),
            };
            match outcome {
                Ok(frame) => self.out[port].push(frame),
                Err(reason) => *self.drops.entry((port, reason)).or_default() += 1,
            }
        }
        Ok(())
    }

    fn receivers(&self, from: usize, to: [u8; 6], vlan: u16) -> Result<Vec<usize>, Reason> {
        let apart = |port: usize| self.ports[from].isolated && self.ports[port].isolated;
        let learned =
            self.learned.get(&(to, vlan)).filter(|(_, seen)| self.second - seen <= AGEING);
        match self.owner(to, vlan).or(learned.map(|&(port, _)| port)) {
            Some(port) if port == from => Err(Reason::SamePort),
            Some(port) if apart(port) => Err(Reason::Isolated),
            Some(port) => Ok(vec![port]),
            None if to == SPANNING_TREE => Err(Reason::LinkLocal),
            None => {
                let hears = |&port: &usize| {
                    let other = &self.ports[port];
                    port != from
                        && !apart(port)
                        && !other.down
                        && !other.detached
                        && other.carries(vlan)
                };
                Some((0..PORTS).filter(hears).collect::<Vec<_>>())
                    .filter(|ports| !ports.is_empty())
                    .ok_or(Reason::NoReceiver)
            }
        }
    }
}

fn random_frame(random: &mut Rng, from: usize) -> Vec<u8> {
    let mut station = |own: usize| match random.u8(..12) {
        0 => BROADCAST,
        1 => mac(static_number(random.usize(..PORTS))),
        2..5 => mac(static_number(own)),
        _ => mac(random.u32(..8)),
    };
    let (to, source) = (station((from + 1) % PORTS), station(from));
    let to = if random.u8(..30) == 0 { SPANNING_TREE } else { to };
    let mut bytes =
        frame(to, source, [14, 42, 60, 64, 65, 114, 115, 1514, 1515][random.usize(..9)]);
    while random.u8(..3) == 0 {
        bytes = tagged(&bytes, random.u16(..4) | random.u16(..8) << 13);
    }
    bytes
}

#[test]
fn the_switch_delivers_and_drops_exactly_what_a_simple_model_does() {
    let mut reasons = std::collections::BTreeSet::new();
    for seed in 0..12 {
        let (mut random, mut model) = (Rng::with_seed(seed), Model::default());
        let switch = Switch::new(SwitchConfig::new().ageing(Duration::from_secs(AGEING))).unwrap();
        let start = Instant::now();
        let mut hosts = Vec::from(crate::fixture::hosts::<PORTS>(&switch));
        hosts.push(Host::on(&switch, "mirror", PortConfig::new().mirror(["0"])));
        model.ports = vec![Settings { small: true, ..Settings::default() }; PORTS];
        for step in 0..600 {
            let port = if step < PORTS { step } else { random.usize(..PORTS) };
            let host = &mut hosts[port];
            if step < PORTS || random.u8(..12) == 0 {
                let settings = Settings::random(&mut random);
                host.port.configure(settings.config(port)).unwrap();
                host.attached =
                    (!settings.detached).then(|| host.port.attach(0, host.inbox.clone()));
                model.configure(port, settings);
                continue;
            }
            model.second += random.u64(..4) / 3;
            let count = [1, 3, 20, 70][random.usize(..4)];
            let frames: Vec<_> = (0..count).map(|_| random_frame(&mut random, port)).collect();
            frames.iter().for_each(|frame| model.send(port, frame));
            host.send_at(frames, start + Duration::from_secs(model.second));

            for (port, host) in hosts.iter().enumerate() {
                let place = format!("seed {seed}, step {step}, port {port} of {:?}", model.ports);
                assert_eq!(host.inbox.take(), std::mem::take(&mut model.out[port]), "{place}");
                for (reason, count) in host.port.stats().drops {
                    let expected = model.drops.get(&(port, reason)).copied().unwrap_or(0);
                    assert_eq!(count, expected, "{reason:?} at {place}");
                }
            }
        }
        reasons.extend(model.drops.keys().map(|&(_, reason)| reason));
    }
    assert_eq!(reasons.len(), 9, "the traffic should meet every rule: {reasons:?}");
}
