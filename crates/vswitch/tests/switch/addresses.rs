//! The table's bounds, and a port's limits.

use std::collections::HashMap;
use std::num::NonZeroU64;
use std::time::{Duration, Instant};

use vswitch::{ConfigError, PortConfig, Reason, Switch, SwitchConfig};

use crate::fixture::{BROADCAST, Host, address, frame, hosts, mac, switch};

fn greetings(numbers: std::ops::Range<u32>) -> impl Iterator<Item = Vec<u8>> {
    numbers.map(|number| frame(BROADCAST, mac(number), 60))
}

fn learned_at(switch: &Switch, port: &str, now: Instant) -> usize {
    switch.fdb(now).iter().filter(|entry| entry.port == port).count()
}

#[test]
fn a_port_at_its_bound_still_sends_and_learns_again_once_its_addresses_age() {
    let (switch, now) = (switch(), Instant::now());
    let mut greedy = Host::on(&switch, "greedy", PortConfig::new().max_macs(10));
    let [other] = hosts(&switch);
    greedy.send_at(greetings(0..25), now);
    assert_eq!((learned_at(&switch, "greedy", now), greedy.port.stats().unlearned), (10, 15));
    assert_eq!(other.inbox.take().len(), 25);

    let later = now + Duration::from_secs(301);
    assert_eq!(switch.learned(later), 0);
    greedy.send_at(greetings(50..55), later);
    let known: Vec<_> = switch.fdb(later).iter().map(|entry| entry.mac).collect();
    assert_eq!(known, (50..55).map(address).collect::<Vec<_>>());
}

#[test]
fn a_port_that_has_filled_the_table_gives_way_to_others_up_to_an_equal_share() {
    let (switch, now) = (Switch::new(SwitchConfig::new().max_macs(100)).unwrap(), Instant::now());
    let [mut first, mut second] = hosts(&switch);
    first.send_at(greetings(0..1000), now);
    assert_eq!(learned_at(&switch, "0", now), 100);
    second.send_at(greetings(1000..2000), now);
    assert_eq!(["0", "1"].map(|port| learned_at(&switch, port, now)), [50, 50]);
}

#[test]
fn every_listed_address_is_found_through_moves_evictions_and_ageing() {
    let config = SwitchConfig::new().max_macs(64).ageing(Duration::from_secs(3));
    let (switch, mut random) = (Switch::new(config).unwrap(), fastrand::Rng::with_seed(1));
    let (mut hosts, mut now) = (hosts::<3>(&switch), Instant::now());
    let mut prober = Host::on(&switch, "prober", PortConfig::new().max_macs(0));
    let mut last_at = HashMap::new();
    for _ in 0..300 {
        let (port, first) = (random.usize(..3), random.u32(..200));
        let numbers = first..first + random.u32(..30);
        last_at.extend(numbers.clone().map(|number| (address(number), port)));
        now += Duration::from_millis(random.u64(..700));
        hosts[port].send_at(greetings(numbers), now);
        hosts.iter().for_each(|host| drop(host.inbox.take()));

        let table = switch.fdb(now);
        assert!(table.len() <= 64);
        for entry in table {
            assert_eq!(entry.port, last_at[&entry.mac].to_string());
            prober.send_at([frame(entry.mac.octets(), mac(999), 60)], now);
            let heard = hosts.each_ref().map(|host| host.inbox.take().len());
            assert_eq!(heard, std::array::from_fn(|port| usize::from(port == last_at[&entry.mac])));
        }
    }
    assert!(hosts[0].port.stats().moves > 0);
}

#[test]
fn a_port_that_leaves_takes_its_addresses_and_its_place_is_not_mistaken_for_it() {
    let switch = switch();
    let [mut stays, Host { port, mut ingress, .. }] = hosts(&switch);
    port.announce(address(7));
    let announcement = stays.inbox.take().remove(0);
    assert_eq!(
        (&announcement[6..14], announcement.len()),
        (&[2, 0, 0, 0, 0, 7, 0x80, 0x35][..], 60)
    );
    assert_eq!(learned_at(&switch, "1", Instant::now()), 1);

    drop(port);
    let newcomer = Host::on(&switch, "new", PortConfig::new());
    ingress.forward([(&mut frame(BROADCAST, mac(8), 60)[..]).into()], Instant::now());
    assert_eq!((switch.fdb(Instant::now()), stays.inbox.take()), (vec![], vec![]));
    stays.send(greetings(1..2));
    assert_eq!(newcomer.inbox.take().len(), 1);
}

#[test]
fn a_static_address_is_refused_to_a_second_port_of_its_vlan() {
    let (switch, config) = (switch(), PortConfig::new().macs([address(1)]));
    let _first = switch.add_port("first", config.clone().vlan(5)).unwrap();
    let second = switch.add_port("second", config.clone().vlan(6)).unwrap();
    let taken = ConfigError::MacTaken { mac: address(1), port: "first".into() };
    assert_eq!(second.configure(config.trunk([5])), Err(taken));
    assert_eq!(switch.fdb(Instant::now())[1].vlan, Some(6));
}

#[test]
fn floods_over_the_limit_are_dropped_and_known_addresses_are_spared() {
    let (switch, start) = (switch(), Instant::now());
    let mut noisy = Host::on(&switch, "noisy", PortConfig::new().flood_rate(NonZeroU64::new(100)));
    let other = Host::on(&switch, "other", PortConfig::new().macs([address(9)]));
    for millisecond in 0..10_000 {
        let frames = [BROADCAST, mac(9)].map(|to| frame(to, mac(1), 60));
        noisy.send_at(frames, start + Duration::from_millis(millisecond));
    }
    let flooded = other.inbox.take().len() as u64 - 10_000;
    assert!((1000..=1021).contains(&flooded), "{flooded}");
    assert_eq!(noisy.dropped(Reason::FloodLimit), 10_000 - flooded);
}

#[test]
fn a_sender_that_keeps_to_its_quota_gets_its_rate() {
    let frames = PortConfig::new().frame_rate(NonZeroU64::new(5000));
    for config in [frames, PortConfig::new().byte_rate(NonZeroU64::new(500_000))] {
        let (switch, start) = (switch(), Instant::now());
        let (mut host, mut now) = (Host::on(&switch, "host", config), start);
        while now < start + Duration::from_secs(2) {
            match host.ingress.quota(now) {
                Ok(mut quota) => {
                    let frames = std::iter::repeat(frame(BROADCAST, mac(1), 100));
                    host.send_at(frames.take_while(|frame| quota.take(frame.len())), now);
                }
                Err(wait) => now += wait,
            }
        }
        let sent = host.port.stats().frames_in;
        assert!((10_000..10_200).contains(&sent), "{sent}");
    }
}

#[test]
fn a_hub_passes_frames_whatever_their_addresses_and_learns_none() {
    let switch = vswitch::Switch::new(vswitch::SwitchConfig::new().hub(true)).unwrap();
    let [mut near, far] = hosts(&switch);
    let lldp = [1, 0x80, 0xc2, 0, 0, 0x0e];
    let frames = [frame(mac(1), mac(1), 60), frame(lldp, mac(1), 60), frame(mac(2), [0; 6], 1514)];
    near.send(frames.clone());
    assert_eq!(far.inbox.take(), frames);
    assert!(near.inbox.take().is_empty() && switch.fdb(std::time::Instant::now()).is_empty());
}

#[test]
fn another_switch_restores_the_addresses_at_their_ports_with_their_ages() {
    let (old, start) = (switch(), Instant::now());
    let [mut a, mut b, mut c] = hosts(&old);
    let after = |seconds| start + Duration::from_secs(seconds);
    a.send_at(greetings(1..2), after(0));
    a.send_at(greetings(2..3), after(200));
    b.send_at(greetings(3..4), after(350));
    c.send_at(greetings(4..5), after(350));
    let saved = old.save_macs(after(400));

    let new = switch();
    let locked = PortConfig::new().locked(true).macs([address(9)]);
    let _ports = [("2", locked), ("1", PortConfig::new()), ("0", PortConfig::new())]
        .map(|(name, config)| Host::on(&new, name, config));
    let now = Instant::now();
    new.restore_macs(&saved, now);
    let learned = |entries: Vec<vswitch::FdbEntry>| -> Vec<_> {
        entries.into_iter().filter(|entry| entry.port != "2").collect()
    };
    assert_eq!(learned(new.fdb(now)), learned(old.fdb(after(400))));
    assert_eq!([new.learned(now), new.learned(now + Duration::from_secs(150))], [2, 1]);
}
