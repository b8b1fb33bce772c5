//! `vmm-args`: what each VMM has to be told to attach a device.

mod cloud_hypervisor;
mod libvirt;
mod nic;
mod qemu;
mod scsi;
mod vf;

use clap::{Args, ValueEnum};
use control_api::text::closest;
use engine::topology::size::Size;
use engine::topology::{Id, Name, Problem, Topology};
use resources::blk::BlkSpec;
use resources::port::vf::VfSpec;
use resources::scsi::ScsiSpec;
use resources::section;

use self::nic::Nic;
use super::flags::parse;

const MIB: u64 = 1 << 20;
const DEFAULT_MEMORY: Size = Size(1024 * MIB);

#[derive(Debug, Args)]
pub(super) struct VmmArgs {
    /// The device, as scsi.NAME or port.NAME if another has its name too, or a VF as PF/NUMBER
    #[arg(value_parser = parse::<Name>)]
    name: Name,
    /// The VMM
    #[arg(long, value_enum, ignore_case = true, default_value_t = Vmm::Qemu)]
    format: Vmm,
    /// The size of the guest's memory, which it must share with the daemon
    #[arg(long, value_name = "SIZE", value_parser = memory, default_value_t = DEFAULT_MEMORY)]
    memory: Size,
    /// Leave the memory out, as for a second device
    #[arg(long, conflicts_with = "memory")]
    no_memory: bool,
    /// QEMU's version, such as 7.2 or 10 [default: that of the QEMU on the PATH, or else 7.2]
    #[arg(long, value_name = "VERSION")]
    qemu_version: Option<qemu::Version>,
    /// The guest runs under KVM, so a NIC can have MSI-X even on QEMU 7
    #[arg(long)]
    kvm: bool,
    /// The disk's target name for libvirt
    #[arg(long, value_name = "DEV", default_value = "vda", value_parser = libvirt::target)]
    target: Name,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Vmm {
    Qemu,
    Libvirt,
    CloudHypervisor,
}

fn memory(text: &str) -> Result<Size, String> {
    let size = parse::<Size>(text)?;
    if size.0 == 0 || !size.0.is_multiple_of(MIB) {
        return Err("give a whole number of MiB with its unit, such as 512M or 4G".to_owned());
    }
    Ok(size)
}

/// One device, and the guest memory to go with it.
struct Disk<'a> {
    name: &'a Name,
    spec: &'a BlkSpec,
    memory_mib: Option<u64>,
}

impl VmmArgs {
    /// The options of `vmm-args NAME`, with no flag but perhaps `--no-memory`.
    pub(super) fn plain(name: Name, no_memory: bool) -> Self {
        let (format, memory, target) = (Vmm::Qemu, DEFAULT_MEMORY, name.clone());
        Self { name, format, memory, no_memory, qemu_version: None, kvm: false, target }
    }

    pub(super) fn render(&self, topology: &Topology) -> Result<String, Problem> {
        let id = self.device(topology);
        let resource = match topology.find(&id) {
            Err(problem) => return self.render_vf(topology).unwrap_or(Err(problem)),
            Ok(resource) => resource,
        };
        if let Some(spec) = resource.spec() {
            return self.render_scsi(&id.name, spec).map_err(|problem| problem.of(&id));
        }
        let wired = resource.spec::<VfSpec>().and_then(|port| port.guest(&id.name, topology));
        if let Some(spec) = resource.spec().or(wired.as_ref()) {
            let nic = Nic { name: &id.name, spec, memory_mib: self.memory_mib() };
            return self.render_nic(&nic).map_err(|problem| problem.of(&id));
        }
        let Some(spec) = resource.spec::<BlkSpec>() else {
            return Err(Problem::new("no VMM attaches to it", "name one with a socket").of(&id));
        };
        let disk = Disk { name: &id.name, spec, memory_mib: self.memory_mib() };
        let text = match self.format {
            Vmm::Qemu => Ok(shell_line(&qemu::arguments(&disk, self.qemu_version()))),
            Vmm::Libvirt => libvirt::xml(&disk, &self.target),
            Vmm::CloudHypervisor => {
                cloud_hypervisor::arguments(&disk).map(|words| shell_line(&words))
            }
        };
        text.map_err(|problem| problem.of(&id))
    }

    fn render_scsi(&self, name: &Name, spec: &ScsiSpec) -> Result<String, Problem> {
        let device = || scsi::arguments(name, spec, self.qemu_version());
        match self.format {
            Vmm::Qemu => Ok(shell_line(&[qemu::memory(self.memory_mib()), device()].concat())),
            Vmm::Libvirt => Ok(scsi::xml(&device(), !self.no_memory)),
            Vmm::CloudHypervisor => Err(scsi::cloud_hypervisor()),
        }
    }

    fn render_nic(&self, nic: &Nic) -> Result<String, Problem> {
        match self.format {
            Vmm::Qemu => Ok(shell_line(&nic.qemu(self.qemu_version(), self.kvm))),
            Vmm::Libvirt => Ok(nic.libvirt()),
            Vmm::CloudHypervisor => nic.cloud_hypervisor().map(|words| shell_line(&words)),
        }
    }

    /// The first device that has the name, with or without its section in front. If there is none,
    /// the one whose section has the most like it.
    fn device(&self, topology: &Topology) -> Id {
        let devices = || topology.resources.keys().filter(|id| id.section.is_device());
        let wanted = self.name.as_str();
        let in_full = |id: &&Id| format!("{}.{}", id.section.key(), id.name.as_str()) == wanted;
        let named = |name| devices().find(|id| id.name.as_str() == name);
        if let Some(id) = named(wanted).or_else(|| devices().find(in_full)) {
            return id.clone();
        }
        let alike = closest(wanted, devices().map(|id| id.name.as_str())).and_then(named);
        alike.map_or(section::BLK, |id| id.section).id(&self.name)
    }

    fn memory_mib(&self) -> Option<u64> {
        (!self.no_memory).then_some(self.memory.0 / MIB)
    }

    fn qemu_version(&self) -> qemu::Version {
        self.qemu_version.unwrap_or_else(qemu::Version::installed)
    }
}

fn needs_server(vmm: &str) -> Problem {
    Problem::new(format_args!("{vmm} cannot listen for a disk"), "set the mode to server")
        .under("mode")
}

/// Quotes only what a shell would touch. Quoting crates also quote `=`, which would break
/// `qemu $(vhost-target vmm-args NAME)`, where the shell splits words and removes no quotes.
fn shell_line(words: &[String]) -> String {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_./,:=+@%".contains(c);
    let quote = |word: &String| match word.chars().all(is_plain) {
        true => word.clone(),
        false => format!("'{}'", word.replace('\'', r"'\''")),
    };
    words.iter().map(quote).collect::<Vec<_>>().join(" ")
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;
    use crate::examples::topology;

    #[derive(Parser)]
    struct Line {
        #[command(flatten)]
        args: VmmArgs,
    }

    pub(super) fn render_in(toml: &str, words: &str) -> Result<String, String> {
        let line = Line::parse_from(["vmm-args"].into_iter().chain(words.split(' ')));
        line.args.render(&topology(toml)).map_err(|problem| problem.to_string())
    }

    fn render(keys: &str, flags: &str) -> Result<String, String> {
        render_in(&format!("blk.vda = {{ bdev = 'b', {keys} }}"), &format!("vda {flags}"))
    }

    #[test]
    fn qemu_gets_shared_memory_and_the_reconnect_option_of_its_version() {
        assert_eq!(
            render("socket = 's'", "--qemu-version 7.2 --memory 2G").unwrap(),
            "-m 2048M -object memory-backend-memfd,id=guest-memory,size=2048M,share=on \
             -machine memory-backend=guest-memory \
             -chardev socket,id=blk-vda,path=/vm/s,reconnect=1 \
             -device vhost-user-blk-pci,chardev=blk-vda"
        );
        assert_eq!(
            render("socket = 's', queues = 4", "--qemu-version 10 --no-memory").unwrap(),
            "-chardev socket,id=blk-vda,path=/vm/s,reconnect-ms=500 \
             -device vhost-user-blk-pci,chardev=blk-vda,num-queues=4"
        );
    }

    #[test]
    fn an_awkward_path_stays_one_value_in_every_format() {
        let socket = r#"socket = "a,b'<&> $c""#;
        let line =
            |format| render(socket, &format!("--qemu-version 7.2 --format {format}")).unwrap();
        assert!(line("qemu").contains(r"'socket,id=blk-vda,path=/vm/a,,b'\''<&> $c,reconnect=1'"));
        assert!(line("libvirt").contains("path='/vm/a,b&apos;&lt;&amp;&gt; $c'"));
        assert!(
            line("cloud-hypervisor").ends_with(r#"'vhost_user=on,socket="/vm/a,b'\''<&> $c"'"#)
        );
    }

    #[test]
    fn a_scsi_controller_is_for_qemu_alone() {
        let topology =
            topology("blk.a = { bdev = 'b', socket = 'a' }\nscsi.a = { socket = 's', queues = 2 }");
        let line = |flags: &str| {
            let words = ["vmm-args", "scsi.a", "--no-memory"].into_iter().chain(flags.split(' '));
            Line::parse_from(words).args.render(&topology).unwrap_or_else(|problem| problem.message)
        };
        assert_eq!(
            line("--qemu-version 7.2"),
            "-chardev socket,id=scsi-a,path=/vm/s \
             -device vhost-user-scsi-pci,chardev=scsi-a,num_queues=2"
        );
        let element = "<qemu:arg value='socket,id=scsi-a,path=/vm/s,reconnect-ms=500'/>";
        assert!(line("--qemu-version 10 --format libvirt").contains(element));
        assert!(line("--format cloud-hypervisor").contains("as a blk instead"));
    }

    #[test]
    fn only_qemu_can_listen() {
        let line = |flags| render("socket = 's', mode = 'client'", flags);
        assert!(line("--qemu-version 7.2").unwrap().contains("path=/vm/s,server=on -device"));
        for flags in ["--format libvirt", "--format cloud-hypervisor"] {
            assert!(line(flags).unwrap_err().contains("set the mode to server"));
        }
    }
}
