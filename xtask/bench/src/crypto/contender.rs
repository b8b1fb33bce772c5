//! The two programs that do the timing, and the line protocol that both speak.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdin, ChildStdout, Command, Stdio};
use std::sync::OnceLock;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::Tier;
use xtask::{cargo, setup};

/// An algorithm's name, and a workload of the paper's or a fixed length.
#[derive(Clone, Copy)]
pub(super) struct Case(pub(super) &'static str, pub(super) usize);

/// A program that sleeps until it is asked to time something.
pub(super) struct Contender {
    child: Child,
    requests: ChildStdin,
    answers: BufReader<ChildStdout>,
}

impl Contender {
    /// mbuf-crypto and RustCrypto: the crate's own `cargo bench` program.
    pub(super) fn product(cpu: usize, tier: Tier) -> Result<Self> {
        static PROGRAM: OnceLock<std::path::PathBuf> = OnceLock::new();
        if PROGRAM.get().is_none() {
            let _ = PROGRAM.set(cargo::build_bench("mbuf-crypto", "workloads")?);
        }
        let mut command = Command::new(PROGRAM.wait());
        command.arg("serve");
        if tier == Tier::Avx2 {
            command.arg("without=Avx512,Vaes,Vpclmulqdq");
        }
        Self::start(command, cpu)
    }

    /// intel-ipsec-mb and OpenSSL, which only `peers.c` links to.
    pub(super) fn peers(cpu: usize, tier: Tier) -> Result<Self> {
        setup::packages(&["gcc", "libc6-dev", "libipsec-mb-dev", "libssl-dev"])?;
        let dir = tempfile::tempdir()?;
        std::fs::write(dir.path().join("peers.c"), include_str!("peers.c"))?;
        let mut compile = Command::new("cc");
        compile.args(["-O2", "-o", "peers", "peers.c", "-lIPSec_MB", "-lcrypto"]).current_dir(&dir);
        setup::run(compile)?;

        let mut command = Command::new(dir.path().join("peers"));
        if tier == Tier::Avx2 {
            // CPUID leaf 7: AVX-512 F, DQ, IFMA, BW and VL, then VAES and VPCLMULQDQ.
            command.env("OPENSSL_ia32cap", "~0:~0x600c0230000");
        }
        Self::start(command, cpu)
    }

    fn start(mut command: Command, cpu: usize) -> Result<Self> {
        rig::cpu::confine(&mut command, cpu);
        let started = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        let mut child = started.with_context(|| format!("starting {command:?}"))?;
        let (requests, answers) =
            child.stdin.take().zip(child.stdout.take()).context("no pipes")?;
        Ok(Self { child, requests, answers: BufReader::new(answers) })
    }

    /// A checksum of every job's output, or `None` if this processor cannot run `path`.
    pub(super) fn checksum(&mut self, case: Case, path: &str) -> Result<Option<u64>> {
        let answer = self.ask(case, path, 0)?;
        Ok((answer != "none").then(|| answer.parse()).transpose()?)
    }

    /// Nanoseconds per buffer, in the best pass that fits in `length`.
    pub(super) fn time(&mut self, case: Case, path: &str, length: Duration) -> Result<f64> {
        Ok(self.ask(case, path, length.as_millis().max(1))?.parse()?)
    }

    fn ask(&mut self, Case(algorithm, workload): Case, path: &str, millis: u128) -> Result<String> {
        let (request, mut answer) =
            (format!("{algorithm} {workload} {path} {millis}"), String::new());
        writeln!(self.requests, "{request}")?;
        ensure!(self.answers.read_line(&mut answer)? > 0, "no answer to `{request}`");
        Ok(answer.trim_end().to_owned())
    }
}

impl Drop for Contender {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
