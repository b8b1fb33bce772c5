//! SPDK's methods that have no counterpart here.

use control_api::text::{printable, quoted};
use engine::topology::Problem;
use rustix::io::Errno;

use super::{Reply, refusal};

/// Methods that tune what we do not have, and change no disk. A saved configuration is full of them.
const TUNING: &str = "\
    accel_assign_opc accel_set_driver accel_set_options ae4dma_scan_accel_module bdev_enable_histogram \
    bdev_examine bdev_iscsi_set_options bdev_nvme_set_hotplug bdev_nvme_set_options \
    bdev_raid_set_options bdev_set_qd_sampling_period bdev_virtio_blk_set_hotplug \
    compressdev_scan_accel_module cuda_scan_accel_module dpdk_cryptodev_scan_accel_module \
    dpdk_cryptodev_set_driver dsa_scan_accel_module framework_disable_cpumask_locks \
    framework_enable_cpumask_locks framework_monitor_context_switch framework_set_scheduler \
    fsdev_set_opts iaa_scan_accel_module ioat_scan_accel_module iobuf_set_options iscsi_set_options \
    keyring_linux_set_options log_clear_flag log_enable_timestamps log_set_flag log_set_level \
    log_set_print_level mlx5_scan_accel_module nvmf_set_config nvmf_set_crdt nvmf_set_max_subsystems \
    scheduler_set_options sock_impl_set_options sock_set_default_impl thread_set_cpumask \
    vfu_tgt_set_base_path virtio_blk_create_transport vmd_enable \
    iscsi_create_auth_group iscsi_create_initiator_group iscsi_create_portal_group \
    iscsi_enable_histogram nvmf_create_transport trace_disable_tpoint_group \
    trace_enable_tpoint_group ublk_create_target";

/// The endings of tuning methods, of which other releases of SPDK have others.
const TUNING_ENDS: [&str; 4] =
    ["_set_options", "_set_opts", "_scan_accel_module", "_scan_accel_engine"];

/// Methods, or with a `*` their beginnings, and what to use instead.
const REFUSED: &[(&str, &str)] = &[
    (
        "bdev_nvme_attach_controller bdev_nvme_start_discovery bdev_nvme_start_mdns_discovery \
         bdev_nvme_cuse_register bdev_nvme_set_multipath_policy bdev_nvme_* \
         bdev_opal_* vmd_*",
        "give the controller to the kernel's nvme driver, or use `nvme connect`, then call \
         bdev_uring_create on its /dev/disk/by-id/nvme-* device",
    ),
    (
        "bdev_iscsi_create bdev_virtio_attach_controller bdev_iscsi_* bdev_virtio_*",
        "attach it with the kernel's driver, then call bdev_uring_create on its block device",
    ),
    (
        "nbd_start_disk ublk_start_disk nvmf_create_subsystem nvmf_subsystem_add_ns \
         nvmf_subsystem_add_host nvmf_subsystem_add_listener iscsi_create_target_node nbd_* \
         ublk_* nvmf_* iscsi_* vfu_*",
        "serve a VM with vhost_create_blk_controller, and any other client with an NBD export",
    ),
    (
        "bdev_delay_create bdev_error_create bdev_ocf_create bdev_ftl_create \
         bdev_zone_block_create bdev_compress_create bdev_delay_* bdev_error_* bdev_ocf_* \
         bdev_ftl_* bdev_zone_* bdev_compress_*",
        "use its base directly, or build the layer with device-mapper and call bdev_uring_create",
    ),
    ("bdev_daos_create fsdev_aio_create bdev_daos_* fsdev_*", "use a file, with bdev_aio_create"),
    ("keyring_file_add_key keyring_*", "use accel_crypto_key_create, or a crypt bdev's key_file"),
    ("bdev_lvol_set_read_only", "take a snapshot with bdev_lvol_snapshot, and use that"),
    (
        "bdev_lvol_clone_bdev bdev_lvol_set_parent bdev_lvol_set_parent_bdev",
        "use `vhost-target image import --snapshot`, then bdev_lvol_clone",
    ),
    (
        "bdev_lvol_start_shallow_copy bdev_lvol_check_shallow_copy",
        "use `vhost-target image export`",
    ),
    ("bdev_rbd_resize", "use `rbd resize`, then `vhost-target set bdev NAME`"),
    ("bdev_reset_iostat", "subtract an earlier reading of bdev_get_iostat"),
    (
        "bdev_get_histogram* thread_get_* framework_get_* accel_get_* iobuf_get_* log_get_* trace_*",
        "use `vhost-target status` and `vhost-target stats`, or those methods",
    ),
    ("spdk_kill_instance", "send the daemon SIGTERM"),
];

pub(super) fn names() -> impl Iterator<Item = &'static str> {
    let refused = REFUSED.iter().flat_map(|(methods, _)| methods.split(' '));
    TUNING.split(' ').chain(refused.filter(|name| !name.ends_with('*')))
}

fn is_tuning(method: &str) -> bool {
    TUNING.split(' ').any(|name| name == method)
        || TUNING_ENDS.iter().any(|end| method.ends_with(end))
}

fn remedy(method: &str) -> Option<&'static str> {
    let fits =
        |name: &str| name.strip_suffix('*').map_or(name == method, |it| method.starts_with(it));
    REFUSED.iter().find(|(methods, _)| methods.split(' ').any(fits)).map(|&(_, remedy)| remedy)
}

pub(super) fn knows(method: &str) -> bool {
    is_tuning(method) || remedy(method).is_some()
}

pub(super) fn answer(method: &str) -> Reply {
    if is_tuning(method) {
        tracing::info!("ignoring {}, which tunes what only SPDK has", printable(method));
        return Ok(true.into());
    }
    let cause = format!("vhost-target does not have SPDK's {}", quoted(method));
    let remedy = remedy(method).unwrap_or("see rpc_get_methods");
    Err(refusal(Errno::NOTSUP, Problem::new(cause, remedy)))
}
