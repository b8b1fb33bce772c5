//! The suites, and what each of them runs.

use anyhow::{Result, ensure};
use clap::ValueEnum;

use super::experiment::Experiment;
use super::report::{Outcome, Peer, Row};
use super::{
    Bench, Comparison, Options, blk, crypto, disk, fair, growth, lvol, net, papers, raid, scsi,
    tunnel,
};

#[derive(Clone, Copy, ValueEnum)]
pub(super) enum Suite {
    /// vhost-user-blk: 4 KiB random I/O on one core, and the cost of idling
    Blk,
    /// What a VM keeps of its rate beside a neighbour at full load on its core
    Fair,
    /// Volumes and splits against their base, first writes, and opening a large pool
    Lvol,
    /// Volumes, files, arrays and images on a real filesystem, against QEMU 10 and nbdkit
    Disk,
    /// mbuf-crypto on one core, against intel-ipsec-mb, OpenSSL and RustCrypto
    Crypto,
    /// Arrays on mapped memory, against memcpy, libpmem, ISA-L and one another
    Raid,
    /// The nbd and rbd bdevs, against qemu-storage-daemon on the same server
    Remote,
    /// vhost-user-scsi, against vhost-user-blk under the same load
    Scsi,
    /// The switch: frames through one core, beside OVS-DPDK and DPDK's vhost library
    Net,
    /// Tunnels: VXLAN beside Linux's own, and sealing ESP in bursts
    Tunnel,
    /// Rates and memory at ten times the usual devices, volumes, capacity, ports and addresses
    Growth,
    /// The experiments of four papers, on as many CPUs as there are
    Papers,
}

/// A run that gives one line of `--json`.
pub(super) enum Item {
    Comparison(Comparison),
    Experiment(Experiment),
}

impl Item {
    pub(super) fn name(&self) -> &str {
        match self {
            Self::Comparison(comparison) => &comparison.name,
            Self::Experiment(experiment) => experiment.name,
        }
    }

    pub(super) fn run(&self, bench: &Bench) -> Result<Outcome> {
        Ok(match self {
            Self::Comparison(it) => Outcome::Comparison(Row::new(it, &(it.measure)(bench)?)),
            Self::Experiment(it) => Outcome::Experiment(it.run(bench)?),
        })
    }
}

impl Suite {
    fn items(self, options: &Options) -> Vec<Item> {
        let comparisons = match self {
            Self::Blk => blk::comparisons(&options.peer),
            Self::Fair => fair::comparisons(),
            Self::Lvol => lvol::comparisons(),
            Self::Disk => disk::comparisons(),
            Self::Crypto => crypto::comparisons(&options.crypto),
            Self::Raid => raid::comparisons(),
            Self::Remote => blk::remote::comparisons(),
            Self::Scsi => scsi::comparisons(),
            Self::Net => net::comparisons(),
            Self::Tunnel => tunnel::comparisons(),
            Self::Growth => growth::comparisons(),
            Self::Papers => {
                return papers::experiments().into_iter().map(Item::Experiment).collect();
            }
        };
        comparisons.into_iter().map(Item::Comparison).collect()
    }

    /// The run's name, with the options that change what it measures.
    pub(super) fn words(self, options: &Options) -> String {
        let name = spelling(&self);
        match self {
            Self::Blk => name + &options.peer.words(),
            Self::Crypto => name + options.crypto.words(),
            _ => name,
        }
    }

    pub(super) fn peers(self) -> &'static [Peer] {
        use Peer::{Crate, Ovs, Package, QemuUtils};
        match self {
            Self::Blk => &[Package("qemu-system-common"), Package("fio")],
            Self::Disk => &[QemuUtils, Package("nbdkit")],
            Self::Crypto => &[
                Package("libipsec-mb-dev"),
                Package("libssl-dev"),
                Crate("aes"),
                Crate("sha1"),
                Crate("sha2"),
            ],
            Self::Raid => &[Package("libpmem1"), Package("libisal2")],
            Self::Remote => &[Package("qemu-system-common"), Package("nbdkit"), Package("librbd1")],
            Self::Net => &[Ovs],
            Self::Papers => &[Package("libipsec-mb-dev"), Crate("aes"), Crate("sha1")],
            Self::Fair | Self::Lvol | Self::Scsi | Self::Tunnel | Self::Growth => &[],
        }
    }
}

/// A value's name on the command line.
pub(super) fn spelling(value: &impl ValueEnum) -> String {
    value.to_possible_value().map(|value| value.get_name().into()).unwrap_or_default()
}

/// The runs that `options` ask for.
pub(super) fn choose(options: &Options) -> Result<Vec<(Suite, Item)>> {
    let suites =
        if options.suite.is_some() { options.suite.as_slice() } else { Suite::value_variants() };
    let items = |&suite: &Suite| suite.items(options).into_iter().map(move |item| (suite, item));
    let mut all: Vec<_> = suites.iter().flat_map(items).collect();
    let names: Vec<_> = all.iter().map(|(_, item)| item.name()).collect();
    for wanted in &options.only {
        let known = names.iter().any(|name| name.contains(wanted));
        ensure!(known, "nothing is named like {wanted:?}; there are {}", names.join(", "));
    }
    if !options.only.is_empty() {
        all.retain(|(_, item)| options.only.iter().any(|part| item.name().contains(part)));
    }
    Ok(all)
}
