//! The switches, each on the back end's CPU, and stopped except while it is measured.

use std::any::Any;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};
use rig::net::{Dpdk, Namespace, Testpmd};
use rig::{Process, WAIT_TIMEOUT, cpu, wait_until};
use rustix::process::Pid;
use rustix::process::{Signal, kill_process};

use super::Bench;

#[derive(Clone, Copy)]
pub(super) enum Peer {
    /// OVS-DPDK with the NORMAL action, and one PMD thread.
    Ovs,
    /// DPDK's vhost library from port to port, with no switching.
    Loop,
}

pub(super) struct Switch {
    pub(super) sockets: Vec<PathBuf>,
    pub(super) pid: u32,
    /// Keeps the processes alive.
    _owner: Box<dyn Any>,
}

fn sockets(dir: &Path, count: usize) -> Vec<PathBuf> {
    (0..count).map(|nth| dir.join(format!("p{nth}"))).collect()
}

/// Lets processes run for as long as `work` takes, and stops them then.
pub(super) fn awake<T>(pids: &[u32], work: impl FnOnce() -> Result<T>) -> Result<T> {
    let tell = |signal| {
        pids.iter()
            .filter_map(|pid| Pid::from_raw(pid.cast_signed()))
            .try_for_each(|pid| kill_process(pid, signal))
    };
    tell(Signal::CONT)?;
    let outcome = work()?;
    tell(Signal::STOP)?;
    Ok(outcome)
}

impl Switch {
    pub(super) fn product(bench: &Bench, ports: usize) -> Result<Self> {
        let port =
            |n| format!("port.p{n} = {{ kind = 'vhost-user', switch = 'br0', socket = 'p{n}' }}\n");
        let all: String = (0..ports).map(port).collect();
        let daemon = bench.start(&format!("switch.br0 = {{}}\n{all}"))?;
        Self::new(sockets(daemon.dir(), ports), daemon.pid(), daemon)
    }

    pub(super) fn peer(bench: &Bench, peer: Peer) -> Result<Self> {
        match peer {
            Peer::Ovs => Self::ovs(&Dpdk::fetch()?, bench.backend_cpu),
            Peer::Loop => Self::vhost_loop(&Dpdk::fetch()?, bench.backend_cpu),
        }
    }

    fn new(sockets: Vec<PathBuf>, pid: u32, owner: impl Any) -> Result<Self> {
        awake(&[pid], || Ok(Self { sockets, pid, _owner: Box::new(owner) }))
    }

    fn vhost_loop(dpdk: &Dpdk, core: usize) -> Result<Self> {
        let dir = rig::scratch_dir()?;
        let (sockets, mut eal) = (sockets(dir.path(), 2), Dpdk::eal_options(64, true));
        let port =
            |(nth, path): (_, &PathBuf)| format!("--vdev=net_vhost{nth},iface={}", path.display());
        eal.extend(sockets.iter().enumerate().map(port));
        let mut testpmd =
            Testpmd::start(dpdk, core, &eal, "--forward-mode=io --total-num-mbufs=4096")?;
        testpmd.ask("start")?;
        Self::new(sockets, testpmd.pid(), (testpmd, dir))
    }

    /// In a namespace of its own, since it makes a TAP device for each bridge.
    fn ovs(dpdk: &Dpdk, core: usize) -> Result<Self> {
        let (dir, namespace) = (rig::scratch_dir()?, Namespace::new()?);
        let command = |program: &str, words: &str| -> Result<Command> {
            let mut command = dpdk.command(program, dir.path())?;
            namespace.entrance()(&mut command);
            cpu::confine(&mut command, core);
            command.args(words.split_whitespace());
            Ok(command)
        };
        let spawn = |program: &str, words: &str| {
            let (mut command, log) =
                (command(program, words)?, File::create(dir.path().join(program))?);
            command.arg("-vsyslog:off").stdout(log.try_clone()?).stderr(log);
            Process::spawn(command)
        };
        let vsctl = |words: &str| Process::stdout_of(command("ovs-vsctl", words)?, WAIT_TIMEOUT);

        Process::stdout_of(command("ovsdb-tool", "create")?, WAIT_TIMEOUT)?;
        let database = spawn("ovsdb-server", "--remote=punix:db.sock")?;
        wait_until("ovsdb-server", WAIT_TIMEOUT, || {
            Ok(dir.path().join("db.sock").exists().then_some(()))
        })?;
        let mask = format!("{:x}{}", 1 << (core % 4), "0".repeat(core / 4));
        // The default pool, which ports share, takes a gigabyte.
        let settings = format!(
            "dpdk-init=true dpdk-lcore-mask={mask} pmd-cpu-mask={mask} per-port-memory=true"
        );
        let extra = format!("dpdk-extra=\"{}\"", Dpdk::eal_options(64, true).join(" "));
        let mut set = command("ovs-vsctl", "--no-wait init -- set Open_vSwitch .")?;
        set.args(
            settings.split(' ').chain([&*extra]).map(|setting| format!("other_config:{setting}")),
        );
        Process::stdout_of(set, WAIT_TIMEOUT)?;
        let vswitchd = spawn("ovs-vswitchd-dpdk", "")?;
        vsctl("add-br br0 -- set Bridge br0 datapath_type=netdev")?;
        for port in ["p0", "p1"] {
            vsctl(&format!("add-port br0 {port} -- set Interface {port} type=dpdkvhostuser"))?;
            let error = vsctl(&format!("get Interface {port} error"))?;
            ensure!(error.trim() == "[]", "OVS refused a port: {error}");
        }
        Self::new(sockets(dir.path(), 2), vswitchd.pid(), (vswitchd, database, dir))
    }
}
