//! Boots Linux, runs one script, and reports how it went.

use std::fs::{self, File};
use std::io::{PipeWriter, Write};
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use tempfile::TempDir;

use super::initramfs::Initramfs;
use super::kernel::Kernel;
use super::qemu::Qemu;
use crate::{Process, scratch_dir, wait_until};

/// Many times what any script needs on an idle machine.
const TIMEOUT: Duration = Duration::from_secs(300);
const MEMORY_MIB: u32 = 512;
const FIRST_DISK_SLOT: usize = 8;
const CONSOLE_LINES_SHOWN: usize = 40;

/// Any oops ends the run. The rest skips work that is slow, or fails on a busy
/// host, when the CPU is emulated.
const KERNEL_ARGUMENTS: &str = "console=ttyS0 quiet panic=-1 oops=panic mitigations=off \
    cryptomgr.notests no_timer_check tsc=reliable lpj=10000000 audit=0 apparmor=0 \
    init_on_alloc=0 rodata=off norandmaps";

/// Without the features that Linux and glibc take for fast, and that are slow to emulate.
/// Linux 6.1 hangs at boot on a CPU that has FSRM without ERMS.
const CPU: &str =
    "max,la57=off,erms=off,fsrm=off,smap=off,smep=off,pku=off,pks=off,avx=off,avx2=off";

/// A two-CPU Linux guest, yet to be started.
pub struct Guest {
    qemu: Qemu,
    kernel: Kernel,
    root: Initramfs,
    modules: Vec<String>,
    variables: Vec<String>,
    disks: Vec<String>,
    arguments: Vec<String>,
    shell_line: Option<String>,
}

impl Guest {
    /// A guest with busybox and the host's `programs`. Fails if the machine lacks any part of it.
    pub fn new(qemu: &Qemu, programs: &[&str]) -> Result<Self> {
        ensure!(cfg!(target_arch = "x86_64"), "guests run the host's programs, so need x86-64");
        let mut root = Initramfs::new()?;
        for name in programs {
            root.add_program(name, format!("usr/local/bin/{name}"))?;
        }
        Ok(Self {
            qemu: qemu.clone(),
            kernel: Kernel::find()?,
            root,
            modules: vec!["virtio_pci".into()],
            variables: Vec::new(),
            disks: Vec::new(),
            arguments: Vec::new(),
            shell_line: None,
        })
    }

    /// Loads kernel modules, and those they need, before the script runs.
    pub fn modules(&mut self, names: &[&str]) -> &mut Self {
        self.modules.extend(names.iter().map(ToString::to_string));
        self
    }

    /// Adds the program at `path`, which need not be installed, as `name`.
    pub fn program_at(&mut self, path: impl AsRef<Path>, name: &str) -> Result<&mut Self> {
        self.root.add_program_at(path.as_ref().into(), format!("usr/local/bin/{name}"))?;
        Ok(self)
    }

    /// Puts a file in the guest.
    pub fn file(&mut self, path: &str, contents: impl Into<Vec<u8>>) -> &mut Self {
        self.root.add_file(path, contents);
        self
    }

    /// Sets a variable in the script's environment. The value cannot hold a double quote.
    pub fn env(&mut self, name: &str, value: &str) -> &mut Self {
        self.variables.push(format!("{name}=\"{value}\""));
        self
    }

    /// Attaches a vhost-user-blk disk, which the script finds at `/dev/disk/NAME`.
    /// The options are added to QEMU's `-chardev` and `-device`.
    pub fn disk(
        &mut self,
        name: &str,
        socket: &Path,
        chardev_options: &[&str],
        device_options: &[&str],
    ) -> &mut Self {
        let slot = FIRST_DISK_SLOT + self.disks.len();
        let chardev = format!("socket,id={name},path={}", socket.display());
        let device = format!("vhost-user-blk-pci,chardev={name},addr={slot:#x}");
        let join = |first: &str, rest: &[&str]| [&[first], rest].concat().join(",");
        self.arguments.extend(["-chardev".into(), join(&chardev, chardev_options)]);
        self.arguments.extend(["-device".into(), join(&device, device_options)]);
        self.disks.push(format!("{name} {slot:02x}\n"));
        self
    }

    /// Adds to QEMU's arguments.
    pub fn arguments(&mut self, words: impl IntoIterator<Item = impl Into<String>>) -> &mut Self {
        self.arguments.extend(words.into_iter().map(Into::into));
        self
    }

    /// Has `sh` add `line` to QEMU's arguments, as if pasted there. The machine
    /// type is then QEMU's default, and the line must supply the guest's memory.
    pub fn paste_arguments(&mut self, line: &str) -> &mut Self {
        self.shell_line = Some(line.to_owned());
        self
    }

    /// Runs `script` to its end, and returns what it printed. Fails unless it exits with 0.
    pub fn run(self, script: &str) -> Result<String> {
        self.start(script)?.finish()
    }

    /// Boots the guest, which runs `script` and then stops.
    pub fn start(mut self, script: &str) -> Result<Running> {
        let dir = scratch_dir()?;
        let mut command = self.command(dir.path());

        for (index, module) in self.kernel.modules(&self.modules)?.into_iter().enumerate() {
            self.root.add_file(format!("modules/{index:03}.ko"), module);
        }
        self.root.add_file("etc/disks", self.disks.concat());
        self.root.add_file("init", include_str!("init.sh"));
        self.root.add_file("script", script);
        self.root.save(&dir.path().join("initramfs"))?;

        let (stdin, input) = std::io::pipe()?;
        command.stdin(stdin).stdout(File::create(dir.path().join("output"))?);
        command.stderr(File::create(dir.path().join("errors"))?);
        Ok(Running { qemu: Process::spawn(command)?, input, dir })
    }

    fn command(&self, dir: &Path) -> Command {
        let mut command = self.qemu.command();
        command.args(["-cpu", CPU, "-smp", "2"]);
        command.arg("-kernel").arg(self.kernel.elf()).arg("-initrd").arg(dir.join("initramfs"));
        // The kernel hands the parameters that it does not know to init, as its environment.
        command.args(["-append", &format!("{KERNEL_ARGUMENTS} {}", self.variables.join(" "))]);
        let file = |name| format!("file:{}", dir.join(name).display());
        command.args(["-serial", &file("console"), "-serial", "stdio", "-serial", &file("status")]);
        command.args(&self.arguments);
        if let Some(line) = &self.shell_line {
            return through_shell(&command, line);
        }
        command.args(["-machine", "q35,sata=off,smbus=off,i8042=off,vmport=off,smm=off"]);
        command.args(Qemu::shared_memory(MEMORY_MIB));
        command
    }
}

fn through_shell(command: &Command, line: &str) -> Command {
    let mut shell = Command::new("sh");
    shell.args(["-c", &format!("exec \"$@\" {line}"), "sh"]);
    shell.arg(command.get_program()).args(command.get_args());
    shell.envs(command.get_envs().filter_map(|(name, value)| Some((name, value?))));
    shell
}

/// A guest that has been started. Dropping it kills QEMU.
pub struct Running {
    qemu: Process,
    input: PipeWriter,
    dir: TempDir,
}

impl Running {
    /// Waits until the script has printed `line`.
    pub fn wait_for(&mut self, line: &str) -> Result<()> {
        let seen = wait_until(&format!("the guest to print {line:?}"), TIMEOUT, || {
            let ended = self.qemu.exit_status()?.is_some();
            let seen = self.read("output").contains(&format!("{line}\n"));
            ensure!(seen || !ended, "the guest stopped before it printed {line:?}");
            Ok(seen.then_some(()))
        });
        seen.map_err(|error| self.explain(&error))
    }

    /// Gives the script a line of input. It must have printed something first:
    /// what arrives during the boot is lost.
    pub fn send(&mut self, line: &str) -> Result<()> {
        writeln!(self.input, "{line}").map_err(|error| self.explain(&error.into()))
    }

    /// Waits for the script's end, and returns what it printed. Fails unless it exits with 0.
    pub fn finish(mut self) -> Result<String> {
        let outcome = self.qemu.wait(TIMEOUT).and_then(|exit| match self.read("status").trim() {
            "0" => Ok(self.read("output")),
            "" => Err(anyhow!("QEMU ended before the script did ({exit})")),
            status => Err(anyhow!("the script exited with {status}")),
        });
        outcome.map_err(|error| self.explain(&error))
    }

    fn explain(&self, error: &anyhow::Error) -> anyhow::Error {
        let console = self.read("console");
        let console: Vec<_> = console.lines().collect();
        anyhow!(
            "{error:#}\n--- the script ---\n{}--- the kernel ---\n{}\n--- QEMU ---\n{}",
            self.read("output"),
            console[console.len().saturating_sub(CONSOLE_LINES_SHOWN)..].join("\n"),
            self.read("errors"),
        )
    }

    fn read(&self, name: &str) -> String {
        let bytes = fs::read(self.dir.path().join(name)).unwrap_or_default();
        String::from_utf8_lossy(&bytes).into_owned()
    }
}
