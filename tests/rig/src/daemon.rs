//! The `vhost-target` binary, run as an operator would run it.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus, Output, Stdio};

use anyhow::{Context, Result, bail, ensure};
use rustix::process::Signal;
use tempfile::TempDir;

use crate::process::{Process, WAIT_TIMEOUT, wait_until};
use crate::scratch::scratch_dir;

type Hook = Box<dyn Fn(&mut Command) + Send + Sync>;

/// A daemon with a temporary directory of its own.
///
/// The directory holds the topology file, so relative paths in a topology start
/// there. It is also the working directory of the daemon and of its commands.
/// Dropping a `Daemon` kills the process, and prints its log if a test is failing.
pub struct Daemon {
    process: Option<Process>,
    binary: PathBuf,
    hooks: Vec<Hook>,
    default_paths: bool,
    dir: TempDir,
}

impl Daemon {
    /// Runs `binary` on `topology` and waits until it is ready.
    pub fn start(binary: impl AsRef<Path>, topology: &str) -> Result<Self> {
        let mut daemon = Self::new(binary)?;
        daemon.run(topology)?;
        Ok(daemon)
    }

    /// Makes the directory and starts nothing, for a test that prepares files first.
    pub fn new(binary: impl AsRef<Path>) -> Result<Self> {
        Ok(Self {
            process: None,
            binary: std::path::absolute(binary)?,
            hooks: Vec::new(),
            default_paths: false,
            dir: scratch_dir()?,
        })
    }

    /// Adjusts every later invocation of the binary: its user, environment or limits.
    pub fn configure(&mut self, hook: impl Fn(&mut Command) + Send + Sync + 'static) {
        self.hooks.push(Box::new(hook));
    }

    /// Uses `binary` for every later command and start. A daemon that runs goes on as it is.
    pub fn set_binary(&mut self, binary: impl AsRef<Path>) -> Result<()> {
        self.binary = std::path::absolute(binary)?;
        Ok(())
    }

    /// Stops passing `--control` and `--state-dir`. The caller must point the
    /// defaults somewhere harmless with [`configure`](Self::configure).
    pub fn use_default_paths(&mut self) {
        self.default_paths = true;
    }

    /// Writes `topology` to the topology file, runs it and waits until it is ready.
    pub fn run(&mut self, topology: &str) -> Result<()> {
        fs::write(self.topology_file(), topology)?;
        self.launch(Some(&self.topology_file()))
    }

    /// Runs with `file`, which need not exist, and waits until it is ready.
    pub fn run_file(&mut self, file: &Path) -> Result<()> {
        self.launch(Some(file))
    }

    /// Runs with no file, so from saved state or as the demo, and waits until it is ready.
    pub fn run_without_file(&mut self) -> Result<()> {
        self.launch(None)
    }

    /// After [`terminate`](Self::terminate) or [`kill`](Self::kill), runs again on
    /// the same state and the same topology file, if there is one.
    pub fn restart(&mut self) -> Result<()> {
        self.launch(Some(self.topology_file()).filter(|file| file.exists()).as_deref())
    }

    fn launch(&mut self, file: Option<&Path>) -> Result<()> {
        ensure!(self.process.is_none(), "the daemon is already running");
        let mut command = self.command(["run"]);
        command.args(file);
        if !self.default_paths {
            command.arg("--state-dir").arg(self.state_dir());
        }
        command.stdout(File::create(self.path("stdout"))?);
        command.stderr(File::options().create(true).append(true).open(self.path("log"))?);

        let mut process = Process::spawn(command)?;
        let ready = wait_until("the \"ready\" line", WAIT_TIMEOUT, || {
            let whole_line = |line: &str| line.starts_with("ready") && line.ends_with('\n');
            let status = process.exit_status()?;
            if self.stdout().split_inclusive('\n').any(whole_line) {
                return Ok(Some(()));
            }
            status.map_or(Ok(None), |status| bail!("it ended first ({status})"))
        });
        if let Err(error) = ready {
            bail!("the daemon did not get ready: {error:#}\n{}{}", self.stdout(), self.log());
        }
        self.process = Some(process);
        Ok(())
    }

    /// The binary with `args`, aimed at this daemon's control socket.
    pub fn command(&self, args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Command {
        let mut command = Command::new(&self.binary);
        command.args(args).current_dir(self.dir()).stdin(Stdio::null());
        if !self.default_paths {
            command.arg("--control").arg(self.control_socket());
        }
        self.hooks.iter().for_each(|hook| hook(&mut command));
        command
    }

    /// Runs a command such as `["status", "--json"]`, whether or not it succeeds.
    pub fn try_cli(&self, args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Result<Output> {
        Process::output(self.command(args), WAIT_TIMEOUT)
    }

    /// Runs a command that must succeed, and returns its standard output.
    pub fn cli(&self, args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Result<String> {
        Process::stdout_of(self.command(args), WAIT_TIMEOUT)
    }

    /// Sends SIGTERM and waits for the daemon to end.
    pub fn terminate(&mut self) -> Result<ExitStatus> {
        self.end(Signal::TERM)
    }

    /// Sends SIGKILL and waits for the daemon to end. Fails if it had already died.
    pub fn kill(&mut self) -> Result<()> {
        self.end(Signal::KILL).map(drop)
    }

    fn end(&mut self, signal: Signal) -> Result<ExitStatus> {
        let mut process = self.process.take().context("the daemon is not running")?;
        process.signal(signal)?;
        process.wait(WAIT_TIMEOUT)
    }

    /// The running process, for other signals.
    ///
    /// # Panics
    /// If the daemon has not been started, or has been stopped.
    pub fn process(&mut self) -> &mut Process {
        self.process.as_mut().expect("the daemon is not running")
    }

    /// The process id.
    ///
    /// # Panics
    /// If the daemon has not been started, or has been stopped.
    pub fn pid(&self) -> u32 {
        self.process.as_ref().expect("the daemon is not running").pid()
    }

    /// The temporary directory.
    pub fn dir(&self) -> &Path {
        self.dir.path()
    }

    /// Where a topology's relative path `name` leads.
    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.dir().join(name)
    }

    /// The file that [`run`](Self::run) writes.
    pub fn topology_file(&self) -> PathBuf {
        self.path("topology.toml")
    }

    /// The path that is given to `--control`.
    pub fn control_socket(&self) -> PathBuf {
        self.path("control.sock")
    }

    /// The path that is given to `--state-dir`.
    pub fn state_dir(&self) -> PathBuf {
        self.path("state")
    }

    /// The standard output of the latest run.
    pub fn stdout(&self) -> String {
        self.read("stdout")
    }

    /// The standard error of every run so far.
    pub fn log(&self) -> String {
        self.read("log")
    }

    fn read(&self, name: &str) -> String {
        String::from_utf8_lossy(&fs::read(self.path(name)).unwrap_or_default()).into_owned()
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("--- the daemon's log ---\n{}", self.log());
        }
    }
}
