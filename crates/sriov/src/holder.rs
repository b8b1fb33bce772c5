//! Finds the process, namespace or interface that uses a VF.

use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::fmt::{self, Display};
use std::fs;
use std::path::{Path, PathBuf};

use crate::config::is_vfio;
use crate::pci::Device;
use crate::system::{System, is_up, names, number, text};
use crate::vfio;

/// A user that would lose a VF if it were destroyed or rebound. It displays as the user's name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Holder(HolderKind);

#[derive(Clone, Debug, PartialEq, Eq)]
enum HolderKind {
    /// A process, such as a VMM, has the VF open. This is the process's name and id, if they can be
    /// seen.
    Process(Option<(String, u32)>),
    /// The VF's interface has been moved to another network namespace, that of this process if
    /// known.
    Namespace(Option<(String, u32)>),
    /// The VF's interface, of this name, is up on the host.
    Interface(String),
    /// A [user](crate::VfConfig::user) within the calling program.
    User(String),
}

impl Holder {
    pub(crate) fn user(name: &str) -> Self {
        Self(HolderKind::User(name.into()))
    }

    /// Whether all that holds the VF is that its interface is up in this network namespace.
    pub fn is_interface(&self) -> bool {
        matches!(self.0, HolderKind::Interface(_))
    }

    pub(crate) fn remedy(&self) -> String {
        match &self.0 {
            HolderKind::Process(_) => "stop that first, or detach the VF from it".into(),
            HolderKind::Namespace(_) => "move the interface back first".into(),
            HolderKind::Interface(name) => {
                format!("release it first with `ip link set {name} down`")
            }
            HolderKind::User(_) => "delete that first".into(),
        }
    }
}

impl Display for Holder {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            HolderKind::Process(Some((name, pid))) => write!(out, "{name} (pid {pid})"),
            HolderKind::Process(None) => write!(out, "a process that cannot be seen from here"),
            HolderKind::Namespace(Some((name, pid))) => {
                write!(out, "the network namespace of {name} (pid {pid})")
            }
            HolderKind::Namespace(None) => write!(out, "another network namespace"),
            HolderKind::Interface(name) => write!(out, "the host's interface {name}"),
            HolderKind::User(name) => out.write_str(name),
        }
    }
}

impl Device {
    /// VFIO and UIO enable a function for just as long as it is open.
    pub(crate) fn is_open(&self) -> bool {
        self.driver().is_some_and(|driver| is_vfio(&driver) || driver == "igb_uio")
            && number::<u32>(self.path("enable")).is_some_and(|users| users > 0)
    }
}

/// The host's processes. Their descriptors are gone through at most once, and only if need be.
pub(crate) struct Processes<'a> {
    system: &'a dyn System,
    vfio_nodes: OnceCell<BTreeMap<PathBuf, u32>>,
}

impl<'a> Processes<'a> {
    pub(crate) fn new(system: &'a dyn System) -> Self {
        Self { system, vfio_nodes: OnceCell::new() }
    }

    pub(crate) fn holder(&self, vf: &Device) -> Option<Holder> {
        self.kind(vf).map(Holder)
    }

    fn kind(&self, vf: &Device) -> Option<HolderKind> {
        if is_vfio(&vf.driver()?) || vf.is_open() {
            let open = self.vfio_nodes.get_or_init(|| self.find_vfio_nodes());
            let pid =
                vfio::nodes(vf).find_map(|node| open.get(&Path::new("/").join(node)).copied());
            return (pid.is_some() || vf.is_open()).then(|| HolderKind::Process(self.named(pid)));
        }
        match vf.interface() {
            Some(name) => is_up(&vf.path("net").join(&name)).then_some(HolderKind::Interface(name)),
            // sysfs hides other namespaces' interfaces, but not the folder that they are in.
            None => vf
                .path("net")
                .exists()
                .then(|| HolderKind::Namespace(self.named(self.process_that_sees(vf)))),
        }
    }

    fn pids(&self) -> impl Iterator<Item = u32> + use<> {
        names(self.system.path("proc")).into_iter().filter_map(|name| name.parse().ok())
    }

    fn named(&self, pid: Option<u32>) -> Option<(String, u32)> {
        pid.and_then(|pid| Some((text(self.system.path(&format!("proc/{pid}/comm")))?, pid)))
    }

    fn find_vfio_nodes(&self) -> BTreeMap<PathBuf, u32> {
        let open = self.pids().flat_map(|pid| {
            let descriptors = fs::read_dir(self.system.path(&format!("proc/{pid}/fd")));
            let descriptors = descriptors.into_iter().flatten().flatten();
            descriptors.filter_map(move |fd| Some((fs::read_link(fd.path()).ok()?, pid)))
        });
        open.filter(|(path, _)| path.starts_with("/dev/vfio")).collect()
    }

    /// A process whose own sysfs shows the VF's interface, as a container's does.
    fn process_that_sees(&self, vf: &Device) -> Option<u32> {
        let folder = |pid: &u32| format!("proc/{pid}/root/sys/bus/pci/devices/{}/net", vf.address);
        self.pids().find(|pid| !names(self.system.path(&folder(pid))).is_empty())
    }
}
