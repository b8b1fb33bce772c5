//! Child processes that never outlive the test that started them.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Output, Stdio};
use std::sync::{LazyLock, mpsc};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use rustix::process::{
    Pid, Signal, getpid, getppid, kill_process, set_parent_process_death_signal,
};

/// How long to wait for something that takes milliseconds on an idle machine.
pub const WAIT_TIMEOUT: Duration = Duration::from_secs(60);

/// A child that is killed when this is dropped, or when our process dies.
#[derive(Debug)]
pub struct Process(Child);

impl Process {
    /// Starts `command`.
    pub fn spawn(mut command: Command) -> Result<Self> {
        let parent = getpid();
        let die_with_parent = move || {
            set_parent_process_death_signal(Some(Signal::KILL))?;
            // The parent may have died before the signal was asked for.
            if getppid() == Some(parent) { Ok(()) } else { Err(io::ErrorKind::Interrupted.into()) }
        };
        // SAFETY: the closure makes two system calls, and neither allocates nor locks.
        unsafe { command.pre_exec(die_with_parent) };

        let program = command.get_program().to_owned();
        let (reply, child) = mpsc::channel();
        SPAWNER.send((command, reply)).expect("the spawner never exits");
        let child = child.recv().expect("the spawner always replies");
        child.map(Self).with_context(|| format!("starting {}", program.display()))
    }

    /// Starts `command` with a lower priority, so that its threads do not starve other tests.
    pub fn spawn_nicely(mut command: Command) -> Result<Self> {
        // SAFETY: the closure makes system calls, and neither allocates nor locks.
        unsafe { command.pre_exec(|| Ok(rustix::process::nice(5).map(drop)?)) };
        Self::spawn(command)
    }

    /// Runs `command` to its end, with no input, and collects what it prints.
    pub fn output(mut command: Command, timeout: Duration) -> Result<Output> {
        let shown = format!("{command:?}");
        // Files, not pipes, so that nothing need be drained while we watch the clock.
        let (stdout, stderr) = (tempfile::tempfile()?, tempfile::tempfile()?);
        command.stdin(Stdio::null()).stdout(stdout.try_clone()?).stderr(stderr.try_clone()?);
        let status = Self::spawn(command)?.wait(timeout).context(shown)?;
        Ok(Output { status, stdout: contents(stdout)?, stderr: contents(stderr)? })
    }

    /// Runs a command that must succeed, and returns its standard output.
    pub fn stdout_of(command: Command, timeout: Duration) -> Result<String> {
        let shown = format!("{command:?}");
        let Output { status, stdout, stderr } = Self::output(command, timeout)?;
        let (stdout, stderr) = (String::from_utf8_lossy(&stdout), String::from_utf8_lossy(&stderr));
        ensure!(status.success(), "{shown} failed ({status})\n{stdout}{stderr}");
        Ok(stdout.into_owned())
    }

    /// The process id.
    pub fn pid(&self) -> u32 {
        self.0.id()
    }

    /// Sends `signal`, unless the process has exited and its id may be another's.
    pub fn signal(&mut self, signal: Signal) -> Result<()> {
        if let Some(status) = self.exit_status()? {
            bail!("cannot send {signal:?}: the process has ended ({status})");
        }
        Ok(kill_process(Pid::from_child(&self.0), signal)?)
    }

    /// Stops the process and waits until all its threads have stopped, or lets it go on.
    pub fn set_frozen(&mut self, is_frozen: bool) -> Result<()> {
        self.signal(if is_frozen { Signal::STOP } else { Signal::CONT })?;
        let tasks = format!("/proc/{}/task", self.pid());
        wait_until("the process's threads to stop", WAIT_TIMEOUT, || {
            let mut states = (std::fs::read_dir(&tasks)?.flatten())
                .filter_map(|task| std::fs::read_to_string(task.path().join("status")).ok());
            Ok((!is_frozen || states.all(|status| status.contains("(stopped)"))).then_some(()))
        })
    }

    /// How the process ended, or `None` while it runs.
    pub fn exit_status(&mut self) -> Result<Option<ExitStatus>> {
        Ok(self.0.try_wait()?)
    }

    /// Waits for the process to end.
    pub fn wait(&mut self, timeout: Duration) -> Result<ExitStatus> {
        wait_until("the process to end", timeout, || self.exit_status())
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

fn contents(mut file: File) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    file.rewind()?;
    file.read_to_end(&mut bytes)?;
    Ok(bytes)
}

type Order = (Command, mpsc::Sender<io::Result<Child>>);

/// The parent-death signal fires when the forking *thread* ends, so every child
/// is forked by one that lasts as long as the process.
static SPAWNER: LazyLock<mpsc::Sender<Order>> = LazyLock::new(|| {
    let (orders, inbox) = mpsc::channel::<Order>();
    std::thread::spawn(move || {
        for (mut command, reply) in inbox {
            let _ = reply.send(command.spawn());
        }
    });
    orders
});

/// Polls `probe` until it yields a value. `what` completes "waiting for …".
pub fn wait_until<T>(
    what: &str,
    timeout: Duration,
    mut probe: impl FnMut() -> Result<Option<T>>,
) -> Result<T> {
    let start = Instant::now();
    loop {
        if let Some(value) = probe()? {
            return Ok(value);
        }
        if start.elapsed() > timeout {
            bail!("gave up waiting for {what} after {timeout:?}");
        }
        std::thread::sleep((start.elapsed() / 8).clamp(MIN_PAUSE, MAX_PAUSE));
    }
}

const MIN_PAUSE: Duration = Duration::from_millis(2);
const MAX_PAUSE: Duration = Duration::from_millis(50);
