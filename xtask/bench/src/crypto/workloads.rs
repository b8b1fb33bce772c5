//! The multi-buffer paper's experiment: its two algorithms on its four workloads.

use anyhow::{Result, ensure};

use super::contender::{Case, Contender};
use super::{Peer, TURN, Tier, WORKLOADS, best_path};
use crate::Bench;
use crate::experiment::Samples;

const ALGORITHMS: [(&str, &str); 2] =
    [("hmac-sha1", "HMAC-SHA1"), ("cbc", "AES-128-CBC encryption")];

/// The workloads that the product's own program can time.
const OURS: [(&str, &str); 3] = [
    ("rustcrypto", "One at a time (RustCrypto)"),
    ("in-order", "InOrder"),
    ("out-of-order", "OutOfOrder"),
];

pub(crate) fn measure(bench: &Bench, samples: &mut Samples) -> Result<()> {
    samples.setup =
        "Less is better. Buffers have 64 bytes (48 for CBC), 330 and 610 on average, and 2048."
            .into();
    let mut ours = Contender::product(bench.backend_cpu, Tier::Native)?;
    let mut theirs = Contender::peers(bench.backend_cpu, Tier::Native)?;
    for (algorithm, panel) in ALGORITHMS {
        for workload in WORKLOADS {
            let case = Case(algorithm, workload);
            let expected = ours.checksum(case, OURS[0].0)?;
            for (path, _) in &OURS[1..] {
                ensure!(ours.checksum(case, path)? == expected, "{path} is wrong on {algorithm}");
            }
            let paths = Peer::IpsecMb.paths(algorithm, Tier::Native);
            let best = best_path(&mut theirs, case, paths, expected)?;
            for _ in bench.schedule.rounds() {
                for (path, series) in OURS {
                    samples.add((panel, "ns"), series, workload, ours.time(case, path, TURN)?);
                }
                let time = theirs.time(case, &best, TURN)?;
                samples.add((panel, "ns"), "intel-ipsec-mb", workload, time);
            }
        }
    }
    Ok(())
}
