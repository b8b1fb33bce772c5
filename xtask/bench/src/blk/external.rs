//! Comparisons with any vhost-user-blk back end that the user has started.

use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::Args;
use rig::blk::{Checker, Memory};

use super::backend::{Backend, Storage};
use super::{Bench, Comparison, DEPTH, Direction, Pair, Workload};

#[derive(Args, Clone)]
#[command(next_help_heading = "Another back end as the peer")]
pub(crate) struct PeerOptions {
    /// Compare with the vhost-user-blk back end at this socket, instead of the usual peers
    #[arg(long, value_name = "PATH")]
    peer_socket: Option<PathBuf>,
    /// Fill the peer's disk and time writes too. This DESTROYS the data in its first 256 MiB
    #[arg(long, requires = "peer_socket")]
    overwrite_peer: bool,
    /// Stop this process while the product is timed, as a peer that polls on the same CPU needs
    #[arg(long, value_name = "PID", requires = "peer_socket")]
    #[arg(value_parser = clap::value_parser!(u32).range(2..=i32::MAX.into()))]
    peer_pid: Option<u32>,
    /// What the product serves in that comparison
    #[arg(long, value_name = "KIND", default_value = "ram", requires = "peer_socket")]
    storage: Storage,
}

impl PeerOptions {
    /// The options as on the command line, each after a space.
    pub(crate) fn words(&self) -> String {
        let storage = crate::suite::spelling(&self.storage);
        let words = |_| format!(" --peer-socket PATH --storage {storage}");
        self.peer_socket.as_ref().map(words).unwrap_or_default()
    }
}

/// `None` unless a peer's socket was given.
pub(super) fn comparisons(options: &PeerOptions) -> Option<Vec<Comparison>> {
    let socket = options.peer_socket.as_ref()?;
    let mut directions = vec![Direction::Read];
    directions.extend(options.overwrite_peer.then_some(Direction::Write));

    let mut all = Vec::new();
    for (name, depth) in [("peer", DEPTH), ("peer-depth1", 1)] {
        for &direction in &directions {
            let (options, socket) = (options.clone(), socket.clone());
            let work = Workload { direction, depth };
            all.push(Comparison {
                name: format!("{name}-{}", direction.name()),
                against: if options.overwrite_peer {
                    "--peer-socket"
                } else {
                    "--peer-socket, not filled"
                },
                unit: "IOPS",
                floor: 1.0,
                goal: 1.0,
                measure: Box::new(move |bench| measure(bench, &options, &socket, work)),
            });
        }
    }
    Some(all)
}

fn measure(
    bench: &Bench,
    options: &PeerOptions,
    socket: &Path,
    work: Workload,
) -> Result<Vec<Pair>> {
    let mut peer = Backend::at(socket.to_owned(), options.peer_pid);
    let span = |peer: &Backend| peer.awake(|| Ok(Checker::connect(socket, peer.options())?.span()));
    peer.span = span(&peer).or_else(|_| {
        // libblkio refuses a back end that has no memory slots.
        peer.memory = Memory::Table;
        span(&peer)
    })?;
    if options.overwrite_peer {
        peer.fill(bench)?;
    }
    let mut product = Backend::product(bench, options.storage)?;
    // A smaller disk fits the caches better, so both get the same.
    product.span = peer.span;
    bench.schedule.alternate(|| product.iops(bench, work), || peer.iops(bench, work))
}
