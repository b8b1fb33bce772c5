//! mbuf-crypto against intel-ipsec-mb, OpenSSL and RustCrypto, on one core.

mod contender;
pub(super) mod workloads;

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::{Args, ValueEnum};

use self::contender::{Case, Contender};
use super::{Bench, Comparison, Pair};

const SCHEDULED: [&str; 4] = ["hmac-sha1", "hmac-sha256", "cbc", "cbc-hmac"];
const WORKLOADS: [usize; 4] = [0, 1, 2, 3];

/// A turn is the best of the passes that fit in this. Short turns see the same neighbours on the host.
const TURN: Duration = Duration::from_millis(8);

#[derive(Args)]
#[group(id = "crypto")]
pub(super) struct Options {
    /// The newest instructions that either side of suite crypto may use
    #[arg(long, value_name = "TIER", default_value = "native")]
    crypto_tier: Tier,
}

impl Options {
    /// The options as on the command line, each after a space.
    pub(super) fn words(&self) -> &'static str {
        match self.crypto_tier {
            Tier::Native => "",
            Tier::Avx2 => " --crypto-tier avx2",
        }
    }
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Tier {
    /// All that this processor has
    Native,
    /// AVX2, AES-NI and SHA-NI, as on Zen 2
    Avx2,
}

#[derive(Clone, Copy, PartialEq)]
enum Peer {
    IpsecMb,
    OpenSsl,
    RustCrypto,
}

impl Peer {
    fn name(self) -> &'static str {
        match self {
            Self::IpsecMb => "intel-ipsec-mb's best path",
            Self::OpenSsl => "OpenSSL",
            Self::RustCrypto => "RustCrypto, one buffer at a time",
        }
    }

    /// Every way that it has to do `algorithm`.
    fn paths(self, algorithm: &str, tier: Tier) -> Vec<String> {
        let managers = &["sse", "avx2", "avx512"][..if tier == Tier::Avx2 { 2 } else { 3 }];
        let interfaces: &[_] = match (self, algorithm) {
            (Self::OpenSsl, _) => return vec!["openssl".into()],
            (Self::RustCrypto, _) => return vec!["rustcrypto".into()],
            (_, "gcm") => &["direct"],
            (_, "cbc-hmac") => &["job"],
            _ => &["job", "burst"],
        };
        let paths =
            |manager| interfaces.iter().map(move |interface| format!("{manager}-{interface}"));
        managers.iter().flat_map(paths).collect()
    }
}

pub(super) fn comparisons(options: &Options) -> Vec<Comparison> {
    let (tier, mut all) = (options.crypto_tier, Vec::new());
    let mut add = |name: String, cases: Vec<Case>, path, peer: Peer, (floor, goal)| {
        let measure = Box::new(move |bench: &Bench| measure(bench, tier, &cases, path, peer));
        all.push(Comparison { name, against: peer.name(), unit: "ns", floor, goal, measure });
    };
    let cases =
        || SCHEDULED.into_iter().flat_map(|name| WORKLOADS.map(|number| Case(name, number)));

    for case @ Case(name, number) in cases() {
        add(
            format!("ipsec-{name}-w{number}"),
            vec![case],
            "out-of-order",
            Peer::IpsecMb,
            (0.92, 1.15),
        );
    }
    add("ipsec-mean".into(), cases().collect(), "out-of-order", Peer::IpsecMb, (1.0, 1.2));
    for case @ Case(name, number) in cases() {
        let targets = match (name, number) {
            ("cbc", 1..) => (2.7, 4.0),
            ("hmac-sha1", _) => (1.35, 1.9),
            _ => continue,
        };
        add(
            format!("rustcrypto-{name}-w{number}"),
            vec![case],
            "out-of-order",
            Peer::RustCrypto,
            targets,
        );
    }
    for case @ Case(name, number) in cases().filter(|case| matches!(case.1, 0 | 3)) {
        add(format!("alone-{name}-w{number}"), vec![case], "alone", Peer::RustCrypto, (0.9, 1.0));
    }
    for len in [512, 4096] {
        add(format!("xts-{len}"), vec![Case("xts", len)], "alone", Peer::OpenSsl, (1.0, 1.4));
    }
    for len in [64, 1420] {
        add(format!("gcm-{len}"), vec![Case("gcm", len)], "alone", Peer::IpsecMb, (0.85, 1.05));
    }
    // The daemon always uses all that the processor has.
    if tier == Tier::Native {
        all.extend(super::blk::encrypted::comparisons("OpenSSL's bare XTS", |bench, len| {
            let mut openssl = Contender::peers(bench.backend_cpu, Tier::Native)?;
            let length = bench.schedule.length;
            Ok(move || openssl.time(Case("xts", len), "openssl", length))
        }));
    }
    all
}

/// Pairs of times for one case, or of their geometric means for several.
fn measure(bench: &Bench, tier: Tier, cases: &[Case], path: &str, peer: Peer) -> Result<Vec<Pair>> {
    let start = if peer == Peer::RustCrypto { Contender::product } else { Contender::peers };
    let mut ours = Contender::product(bench.backend_cpu, tier)?;
    let mut theirs = start(bench.backend_cpu, tier)?;
    let mut runs = Vec::new();
    for &case in cases {
        let expected = ours.checksum(case, path)?;
        let best = best_path(&mut theirs, case, peer.paths(case.0, tier), expected)?;
        // `alternate` takes rates.
        let rate = |side: &mut Contender, path| Ok(1.0 / side.time(case, path, TURN)?);
        runs.push(bench.schedule.alternate(|| rate(&mut ours, path), || rate(&mut theirs, &best))?);
    }
    let mean = |index: usize| {
        let time = |rate: fn(&Pair) -> f64| {
            let logs = runs.iter().map(|pairs| -rate(&pairs[index]).ln());
            (logs.sum::<f64>() / runs.len() as f64).exp()
        };
        Pair::of_cost(time(|pair| pair.product), time(|pair| pair.peer))
    };
    Ok((0..bench.schedule.pairs).map(mean).collect())
}

/// The fastest of `paths`, each of which must give the `expected` checksum.
fn best_path(
    peer: &mut Contender,
    case: Case,
    paths: Vec<String>,
    expected: Option<u64>,
) -> Result<String> {
    let mut usable = Vec::new();
    for path in paths {
        let Some(found) = peer.checksum(case, &path)? else { continue };
        ensure!(Some(found) == expected, "{path} and the product disagree on {}", case.0);
        usable.push((path, 0.0));
    }
    for _ in 0..if usable.len() > 1 { 3 } else { 0 } {
        for (path, total) in &mut usable {
            *total += peer.time(case, path, Duration::ZERO)?;
        }
    }
    let best = usable.into_iter().min_by(|a, b| a.1.total_cmp(&b.1));
    Ok(best.context("this processor can run none of the peer's paths")?.0)
}
