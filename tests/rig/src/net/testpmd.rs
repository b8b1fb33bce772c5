//! DPDK's testpmd, told what to do as at its prompt.

use std::fs::{self, File};
use std::io::{PipeWriter, Write};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;

use super::Dpdk;
use crate::{Process, WAIT_TIMEOUT, scratch_dir, wait_until};

const PROMPT: &str = "testpmd> ";

/// A NIC of testpmd's on a vhost-user socket, with rings of 1024 and mergeable buffers.
#[derive(Clone, Copy, Debug)]
pub struct VirtioUser<'a> {
    /// The socket.
    pub socket: &'a Path,
    /// The port's address.
    pub mac: &'a str,
    /// Whether testpmd listens.
    pub listens: bool,
    /// Packed rings in order, rather than split ones.
    pub packed: bool,
    /// The port's queue pairs.
    pub queues: u16,
}

impl VirtioUser<'_> {
    /// The option for testpmd's `nth` port.
    pub fn option(&self, nth: usize) -> String {
        let Self { socket, mac, queues, .. } = *self;
        let (path, server, packed) =
            (socket.display(), u8::from(self.listens), u8::from(self.packed));
        format!(
            "--vdev=net_virtio_user{nth},path={path},mac={mac},queues={queues},queue_size=1024,\
             server={server},packed_vq={packed},in_order={packed},mrg_rxbuf=1"
        )
    }
}

/// A running testpmd. Dropping it kills it.
#[derive(Debug)]
pub struct Testpmd {
    process: Process,
    input: PipeWriter,
    /// How much of its output has been handed out.
    seen: usize,
    dir: TempDir,
}

impl Testpmd {
    /// Starts it on `cpu`, with `eal` options, which name its ports, and its own `options`.
    pub fn start(dpdk: &Dpdk, cpu: usize, eal: &[String], options: &str) -> Result<Self> {
        let dir = scratch_dir()?;
        let mut command = dpdk.command("dpdk-testpmd", dir.path())?;
        command.arg(format!("--lcores=0@{cpu},1@{cpu}")).args(eal);
        command
            .args(["--", "-i", "--no-mlockall", "--no-flush-rx"])
            .args(options.split_whitespace());
        let ((stdin, input), log) = (std::io::pipe()?, File::create(dir.path().join("log"))?);
        command.stdin(stdin).stdout(log.try_clone()?).stderr(log);
        let mut testpmd = Self { process: Process::spawn(command)?, input, seen: 0, dir };
        testpmd.answer()?;
        Ok(testpmd)
    }

    /// The process id.
    pub fn pid(&self) -> u32 {
        self.process.pid()
    }

    /// Gives it a command, and returns what it says to that.
    pub fn ask(&mut self, command: &str) -> Result<String> {
        self.input.write_all(format!("{command}\n").as_bytes())?;
        self.answer()
    }

    /// Each port's values of these counters, such as `RX-packets` or `Rx-pps`. A rate is that since
    /// the last call.
    pub fn counters<const N: usize>(&mut self, names: [&str; N]) -> Result<[Vec<u64>; N]> {
        let answer = self.ask("show port stats all")?;
        let number = |rest: &str| rest.strip_prefix(':')?.split_whitespace().next()?.parse().ok();
        Ok(names.map(|name| answer.split(name).skip(1).filter_map(number).collect()))
    }

    fn answer(&mut self) -> Result<String> {
        let read = || fs::read(self.dir.path().join("log")).unwrap_or_default();
        let answer = wait_until("testpmd's prompt", WAIT_TIMEOUT, || {
            ensure!(self.process.exit_status()?.is_none(), "testpmd has ended");
            let new = String::from_utf8_lossy(&read()[self.seen..]).into_owned();
            Ok(new.find(PROMPT).map(|end| new[..end + PROMPT.len()].to_owned()))
        });
        let answer = answer.with_context(|| String::from_utf8_lossy(&read()).into_owned())?;
        self.seen += answer.len();
        Ok(answer)
    }
}
