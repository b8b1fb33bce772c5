//! vhost-user-blk back ends, each stopped except while it is measured.

use std::any::Any;
use std::fs::File;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, bail};
use clap::ValueEnum;
use rig::blk::{Checker, Load, Memory, Notify, Options, pattern};
use rig::{Daemon, Process, WAIT_TIMEOUT, cpu};
use rustix::process::Pid;
use rustix::process::{Signal, kill_process};
use tempfile::TempDir;

use super::{Bench, DISK_LEN, Direction, REQUEST_LEN, Workload};

const IMAGE: &str = "disk.raw";
const PROGRAM: &str = "qemu-storage-daemon";
const SOCKET: &str = "disk.sock";

/// The storage that holds a back end's data.
#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(super) enum Storage {
    /// Nothing: writes are dropped
    Null,
    /// A RAM disk
    Ram,
    /// A file on tmpfs
    Tmpfs,
    /// A file on a disk, with direct I/O
    Direct,
    /// A RAM disk under AES-256-XTS, with sectors of 512 bytes
    Xts512,
    /// A RAM disk under AES-256-XTS, with sectors of 4096 bytes
    Xts4096,
}

impl Storage {
    /// A directory with an image in it, if this kind has one.
    fn make_image(self) -> Result<Option<TempDir>> {
        let dir = match self {
            Self::Null | Self::Ram | Self::Xts512 | Self::Xts4096 => return Ok(None),
            Self::Tmpfs => rig::tmpfs_dir()?,
            Self::Direct => rig::disk_dir()?,
        };
        File::create(dir.path().join(IMAGE))?.set_len(DISK_LEN as u64)?;
        Ok(Some(dir))
    }
}

pub(crate) struct Backend {
    pub(crate) socket: PathBuf,
    /// `None` for another's process that we may not stop.
    pub(crate) pid: Option<u32>,
    pub(super) memory: Memory,
    pub(super) notify: Notify,
    /// How much of the disk is used.
    pub(super) span: usize,
    /// Keeps the process alive, where it is ours.
    owner: Box<dyn Any>,
    image_dir: Option<TempDir>,
}

impl Backend {
    pub(super) fn product(bench: &Bench, storage: Storage) -> Result<Self> {
        let image_dir = storage.make_image()?;
        let bdev = match &image_dir {
            Some(dir) => {
                let (path, direct) = (dir.path().join(IMAGE), storage == Storage::Direct);
                format!("kind = 'file', path = '{}', direct = {direct}", path.display())
            }
            None if storage == Storage::Null => format!("kind = 'null', size = {DISK_LEN}"),
            None => format!("kind = 'ram', size = {DISK_LEN}"),
        };
        let daemon = Daemon::new(&bench.daemon)?;
        let bdevs = match storage {
            Storage::Xts512 | Storage::Xts4096 => {
                std::fs::write(daemon.path("key"), pattern(1, 0..64))?;
                let sector = if storage == Storage::Xts512 { 512 } else { 4096 };
                let crypt = format!("base = 'base', key_file = 'key', sector_size = {sector}");
                format!("bdev.base = {{ {bdev} }}\nbdev.disk = {{ kind = 'crypt', {crypt} }}")
            }
            _ => format!("bdev.disk = {{ {bdev} }}"),
        };
        Self::product_on(bench, daemon, &bdevs)?.with_image(image_dir).prepare(bench, storage)
    }

    /// The product, serving the one of `bdevs` that is called `disk`.
    pub(crate) fn product_on(bench: &Bench, mut daemon: Daemon, bdevs: &str) -> Result<Self> {
        let core = bench.backend_cpu;
        daemon.configure(move |command| cpu::confine(command, core));
        daemon.run(&format!(
            "version = 1
             cores = [{core}]
             {bdevs}
             blk.vda = {{ bdev = 'disk', socket = '{SOCKET}' }}"
        ))?;
        Ok(Self::of(daemon))
    }

    /// The product, which is already running.
    pub(crate) fn of(daemon: Daemon) -> Self {
        Self::at(daemon.path(SOCKET), Some(daemon.pid())).owning(daemon)
    }

    /// The product's daemon, which answers commands only while it is [`awake`](Self::awake).
    pub(crate) fn daemon(&self) -> Result<&Daemon> {
        self.owner.downcast_ref().context("this is not the product")
    }

    /// The product's daemon, which is no longer stopped.
    pub(crate) fn into_daemon(mut self) -> Result<Daemon> {
        let owner = std::mem::replace(&mut self.owner, Box::new(()));
        Ok(*owner.downcast().ok().context("this is not the product")?)
    }

    /// qemu-storage-daemon at its fastest: an I/O thread, io_uring, and a null
    /// device that does not even zero what is read.
    pub(super) fn storage_daemon(bench: &Bench, storage: Storage) -> Result<Self> {
        let image_dir = storage.make_image()?;
        let node = match &image_dir {
            Some(dir) => format!(
                "driver=file,filename={},aio=io_uring,cache.direct={}",
                dir.path().join(IMAGE).display(),
                if storage == Storage::Direct { "on" } else { "off" },
            ),
            None if storage == Storage::Null => {
                format!("driver=null-co,size={DISK_LEN},read-zeroes=off")
            }
            None => bail!("{PROGRAM} has no RAM disk"),
        };
        Self::storage_daemon_on(bench, &node)?.with_image(image_dir).prepare(bench, storage)
    }

    /// qemu-storage-daemon, serving the `--blockdev` that `node` describes.
    pub(super) fn storage_daemon_on(bench: &Bench, node: &str) -> Result<Self> {
        xtask::setup::program(PROGRAM, "qemu-system-common")?;
        Self::storage_daemon_from(bench, Command::new(rig::program(PROGRAM)?), node)
    }

    /// The qemu-storage-daemon that `command` runs, serving the `--blockdev` that `node` describes.
    pub(crate) fn storage_daemon_from(
        bench: &Bench,
        mut command: Command,
        node: &str,
    ) -> Result<Self> {
        let dir = rig::scratch_dir()?;
        let socket = dir.path().join(SOCKET);
        command.args([
            "--object",
            "iothread,id=io",
            "--blockdev",
            &format!("{node},node-name=disk"),
        ]);
        command.arg("--export").arg(format!(
            "type=vhost-user-blk,id=vda,node-name=disk,iothread=io,writable=on,\
             addr.type=unix,addr.path={}",
            socket.display()
        ));
        command.stdout(std::io::stderr());
        cpu::confine(&mut command, bench.backend_cpu);
        let mut process = Process::spawn(command)?;
        rig::wait_until(PROGRAM, WAIT_TIMEOUT, || match process.exit_status()? {
            Some(status) => bail!("{PROGRAM} ended ({status})"),
            None => Ok(UnixStream::connect(&socket).ok()),
        })?;
        let backend = Self::at(socket, Some(process.pid()));
        Ok(backend.owning((process, dir)))
    }

    /// A back end that is already running.
    pub(super) fn at(socket: PathBuf, pid: Option<u32>) -> Self {
        let (memory, notify, span) = (Memory::Slots, Options::default().notify, DISK_LEN);
        Self { socket, pid, memory, notify, span, owner: Box::new(()), image_dir: None }
    }

    fn owning(mut self, owner: impl Any) -> Self {
        self.owner = Box::new(owner);
        self
    }

    fn with_image(mut self, image_dir: Option<TempDir>) -> Self {
        self.image_dir = image_dir;
        self
    }

    fn prepare(mut self, bench: &Bench, storage: Storage) -> Result<Self> {
        if storage == Storage::Tmpfs {
            // The back end has it open, and an interrupted run must not leave RAM taken.
            self.image_dir = None;
        }
        self.fill(bench)?;
        Ok(self)
    }

    /// Writes the whole span: holes and untouched pages are unrealistically fast to read.
    pub(super) fn fill(&self, bench: &Bench) -> Result<()> {
        let (socket, options) = (&self.socket, self.options());
        self.awake(|| cpu::run_on(bench.client_cpu, || Checker::connect(socket, options)?.fill(1)))
    }

    pub(super) fn iops(&self, bench: &Bench, work: Workload) -> Result<f64> {
        let load = Load {
            read_percent: if work.direction == Direction::Read { 100 } else { 0 },
            request_len: REQUEST_LEN,
            warmup: bench.schedule.warmup,
            length: bench.schedule.length,
        };
        let (socket, options) = (&self.socket, Options { depth: work.depth, ..self.options() });
        Ok(self.awake(|| cpu::run_on(bench.client_cpu, || load.run(socket, options)))?.iops)
    }

    /// Changes how the product polls, from its default of "adaptive".
    pub(super) fn set_poll(&self, mode: &str) -> Result<()> {
        self.awake(|| self.daemon()?.cli(["set", "daemon", "--poll", mode])).map(drop)
    }

    pub(super) fn options(&self) -> Options {
        Options { memory: self.memory, notify: self.notify, span: self.span, ..Options::default() }
    }

    /// The file that holds the data.
    pub(super) fn image(&self) -> Result<PathBuf> {
        Ok(self.image_dir.as_ref().context("this back end has no file")?.path().join(IMAGE))
    }

    /// Lets the back end run for the length of `work`. Both sides of a comparison
    /// share a core, where an idle poller would take half from the other.
    pub(crate) fn awake<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        self.signal(Signal::CONT)?;
        let outcome = work()?;
        self.signal(Signal::STOP)?;
        Ok(outcome)
    }

    fn signal(&self, signal: Signal) -> Result<()> {
        let Some(pid) = self.pid.and_then(|pid| Pid::from_raw(pid.cast_signed())) else {
            return Ok(());
        };
        kill_process(pid, signal).with_context(|| format!("sending {signal:?} to process {pid}"))
    }
}

impl Drop for Backend {
    fn drop(&mut self) {
        // Another's process must not be left stopped.
        let _ = self.signal(Signal::CONT);
    }
}
