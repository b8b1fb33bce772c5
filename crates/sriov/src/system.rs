//! All that changes the host, behind a trait so that unit tests can stand in for the kernel.

use std::fmt::Debug;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use crate::Settings;
use crate::config::Setting;
use crate::netlink::link;

pub(crate) trait System: Debug + Send + Sync {
    /// Where `sys`, `proc` and `dev` are.
    fn root(&self) -> &Path;

    /// Writes an attribute in sysfs.
    fn write(&self, path: &Path, value: &str) -> io::Result<()>;

    /// Loads a module. The caller notices a failure by the missing driver.
    fn load_module(&self, name: &str);

    /// The settings of each VF of the interface with this index.
    fn settings(&self, interface: u32) -> io::Result<Vec<Settings>>;

    fn set(&self, interface: u32, vf: u32, setting: Setting) -> io::Result<()>;

    fn set_up(&self, interface: u32, up: bool) -> io::Result<()>;

    fn path(&self, relative: &str) -> PathBuf {
        self.root().join(relative)
    }
}

#[derive(Debug)]
pub(crate) struct Linux;

impl System for Linux {
    fn root(&self) -> &Path {
        Path::new("/")
    }

    fn write(&self, path: &Path, value: &str) -> io::Result<()> {
        File::options().write(true).open(path)?.write_all(value.as_bytes())
    }

    fn load_module(&self, name: &str) {
        let mut modprobe = Command::new("modprobe");
        modprobe.args(["-q", "-b", "--", name]).stdin(Stdio::null()).stdout(Stdio::null());
        let _ = modprobe.stderr(Stdio::null()).status();
    }

    fn settings(&self, interface: u32) -> io::Result<Vec<Settings>> {
        link::vf_settings(interface)
    }

    fn set(&self, interface: u32, vf: u32, setting: Setting) -> io::Result<()> {
        link::set_vf(interface, vf, setting)
    }

    fn set_up(&self, interface: u32, up: bool) -> io::Result<()> {
        link::set_flags(interface, link::UP, up)
    }
}

/// An attribute, without its newline.
pub(crate) fn text(path: impl AsRef<Path>) -> Option<String> {
    fs::read_to_string(path).ok().map(|text| text.trim().to_owned())
}

pub(crate) fn number<T: std::str::FromStr>(path: impl AsRef<Path>) -> Option<T> {
    text(path)?.parse().ok()
}

/// The last part of where a symbolic link leads.
pub(crate) fn link_name(path: impl AsRef<Path>) -> Option<String> {
    Some(fs::read_link(path).ok()?.file_name()?.to_string_lossy().into_owned())
}

/// The names in a folder, sorted. A folder that cannot be read is empty.
pub(crate) fn names(path: impl AsRef<Path>) -> Vec<String> {
    let entries = fs::read_dir(path).into_iter().flatten().flatten();
    let mut names: Vec<_> = entries.filter_map(|it| it.file_name().into_string().ok()).collect();
    names.sort();
    names
}

/// Whether the interface whose folder this is has been set up.
pub(crate) fn is_up(interface: &Path) -> bool {
    let flags = text(interface.join("flags")).unwrap_or_default();
    u32::from_str_radix(flags.trim_start_matches("0x"), 16).is_ok_and(|flags| flags & link::UP != 0)
}
