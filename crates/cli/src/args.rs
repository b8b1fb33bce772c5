//! The command line. The flags of `create` and `set` come from the specs, in [`super::flags`].

use std::path::PathBuf;

use clap::{Args, Parser, Subcommand};
use engine::topology::Name;
use engine::topology::access::{Group, Mode};

use super::flags::{Create, Set, parse};
use super::lvol::{Fsck, Lvol};
use super::switch::SwitchCommand;
use super::vmm::VmmArgs;

/// Serves virtual machines their disks and their network over vhost-user
#[derive(Debug, Parser)]
#[command(name = "vhost-target", version)]
#[command(after_help = "To try it, `vhost-target run` serves a demo disk and switch.")]
pub(super) struct Cli {
    /// The daemon's control socket [default: control.sock in $XDG_RUNTIME_DIR/vhost-target, or for
    /// root in /run/vhost-target]
    #[arg(long, global = true, value_name = "SOCKET", env = "VHOST_TARGET_CONTROL")]
    #[arg(display_order = 900)]
    pub(super) control: Option<PathBuf>,
    #[command(subcommand)]
    pub(super) command: Command,
}

#[derive(Debug, Subcommand)]
pub(super) enum Command {
    /// Serve the saved state and FILE, or with neither a demo, until a signal stops it
    Run(Run),
    /// Validate a topology file, with no daemon and without touching anything
    Check {
        /// A topology in TOML or JSON, or - for standard input
        file: PathBuf,
    },
    /// Bring the running daemon in line with a topology file, entirely or not at all
    Apply {
        /// A topology in TOML or JSON, or - for standard input
        file: PathBuf,
        /// Also delete what FILE does not have
        #[arg(long)]
        prune: bool,
        #[command(flatten)]
        flags: ChangeFlags,
    },
    /// Add a resource
    #[command(subcommand_value_name = "KIND", subcommand_help_heading = "Kinds")]
    Create {
        #[command(subcommand)]
        edit: Create,
        #[command(flatten)]
        flags: ChangeFlags,
    },
    /// Change some keys of a resource, or with none retry one that has failed
    #[command(subcommand_value_name = "KIND", subcommand_help_heading = "Kinds")]
    Set {
        #[command(subcommand)]
        edit: Set,
        #[command(flatten)]
        flags: ChangeFlags,
    },
    /// Remove a resource, and keep its file or volume
    Delete {
        /// The resource's section, such as blk or bdev, or the kind that it must have, such as ram
        #[arg(value_parser = super::flags::kind)]
        kind: &'static str,
        /// The resource's name
        #[arg(value_parser = parse::<Name>)]
        name: Name,
        #[command(flatten)]
        flags: ChangeFlags,
    },
    /// Have a new daemon take over from the running one, unnoticed by the guests
    Upgrade(super::upgrade::Upgrade),
    /// Wait in place of the first daemon's process after an upgrade
    #[command(hide = true)]
    StandBy,
    /// Show the cores and the resources, and why any has failed
    Status(Format),
    /// Show counters since each device and core started
    Stats(Format),
    /// Print the running topology, as `apply` takes it
    Config(Format),
    /// Watch the cores, disks, ports, pools and arrays
    Top(crate::top::Top),
    /// Print the Prometheus metrics once. `create metrics` serves them over HTTP
    Metrics,
    /// Check this host and this user's rights, and say how to fix what is lacking
    Doctor(crate::doctor::Doctor),
    /// Print the JSON Schema of a topology
    Schema,
    /// Print a shell's completion script
    Completions {
        /// The shell
        #[arg(ignore_case = true)]
        shell: clap_complete::Shell,
    },
    /// Write a man page for each command
    Manual {
        /// An existing folder, such as ~/.local/share/man/man1
        dir: PathBuf,
    },
    /// Print what a VMM needs to attach a device
    VmmArgs(VmmArgs),
    /// Manage the volumes and snapshots in pools. `create lvol` makes a new volume
    #[command(subcommand)]
    Lvol(Lvol),
    /// Copy disk images into volumes, and disks into images
    #[command(subcommand)]
    Image(super::image::Image),
    /// Check a pool that is not in use, and change nothing
    Fsck(Fsck),
    /// Watch and repair RAID arrays
    #[command(subcommand)]
    Raid(super::raid::Command),
    /// List, wait for and cancel long work: inflates, imports, rebuilds and scrubs
    #[command(subcommand)]
    Job(super::job::Job),
    /// Look into a switch: its addresses, or a port's frames
    #[command(subcommand)]
    Switch(SwitchCommand),
    /// List this host's SR-IOV functions, or ask whether to use them
    #[command(subcommand)]
    Sriov(super::sriov::Command),
}

#[derive(Debug, Args)]
pub(super) struct Run {
    /// A topology, or an SPDK JSON configuration, to apply over the saved state
    pub(super) file: Option<PathBuf>,
    /// Where changes are saved [default: $XDG_STATE_HOME/vhost-target, or for root
    /// /var/lib/vhost-target]
    #[arg(long, value_name = "DIR")]
    pub(super) state_dir: Option<PathBuf>,
    /// Where the sockets of SPDK's vhost controllers go [default: beside the control socket]
    #[arg(long, short = 'S', value_name = "DIR")]
    pub(super) socket_dir: Option<PathBuf>,
    /// Forget saved resources that FILE does not have
    #[arg(long, requires = "file")]
    pub(super) prune: bool,
    #[command(flatten)]
    pub(super) consent: Consent,
    /// The group that owns the control socket. Its members get all of the daemon's rights
    #[arg(long, value_name = "GROUP", value_parser = parse::<Group>)]
    pub(super) control_group: Option<Group>,
    /// The control socket's permissions [default: 0600, or 0660 with a group]
    #[arg(long, value_name = "MODE", value_parser = parse::<Mode>)]
    pub(super) control_mode: Option<Mode>,
    #[command(flatten)]
    pub(super) log: daemon::log::Options,
}

#[derive(Clone, Debug, Args)]
pub(super) struct ChangeFlags {
    /// Print what would change, and change nothing
    #[arg(long, global = true, display_order = 800)]
    pub(super) dry_run: bool,
    /// Go ahead even if a VM is disconnected
    #[arg(long, global = true, display_order = 801)]
    pub(super) force: bool,
    #[command(flatten)]
    pub(super) consent: Consent,
}

#[derive(Debug, Args)]
pub(super) struct Format {
    /// Print JSON
    #[arg(long)]
    pub(super) json: bool,
}

#[derive(Clone, Debug, Default, Args)]
pub(super) struct Consent {
    /// Let this bdev or pool be made afresh, and destroy whatever its storage holds instead
    #[arg(long, global = true, value_name = "NAME", display_order = 802)]
    pub(super) erase: Vec<String>,
    /// Let this bdev or pool serve what its storage holds now, though that is another or an older copy
    #[arg(long, global = true, value_name = "NAME", display_order = 803)]
    pub(super) adopt: Vec<String>,
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    #[test]
    fn no_key_of_any_spec_clashes_with_another_flag() {
        super::Cli::command().debug_assert();
    }

    #[test]
    fn the_version_names_the_program_and_not_this_crate() {
        assert!(super::Cli::command().render_version().starts_with("vhost-target "));
    }
}
