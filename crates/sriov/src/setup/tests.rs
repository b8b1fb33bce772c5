use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::symlink;

use crate::fake::{Fake, Iommu, Quirks, address};
use crate::system::System;
use crate::{Driver, LinkState, PcieLink, Pf, Settings, VfConfig};

const MAC: Option<[u8; 6]> = Some([2, 0, 0, 0, 0, 0x10]);
const GUESTS_CHOICE: Option<[u8; 6]> = Some([2, 0, 0, 0, 0, 0x99]);

/// One VF on its kernel driver with an address and a VLAN, and one on VFIO.
fn pair() -> Vec<VfConfig> {
    let settings = Settings { mac: MAC, vlan: 7, ..Settings::default() };
    vec![
        VfConfig { settings, ..VfConfig::default() },
        VfConfig { driver: Driver::vfio(), ..VfConfig::default() },
    ]
}

fn edited(edit: impl FnOnce(&mut Vec<VfConfig>)) -> Vec<VfConfig> {
    let mut configs = pair();
    edit(&mut configs);
    configs
}

fn set_up(configs: &[VfConfig]) -> (std::sync::Arc<Fake>, Pf) {
    let (fake, pf) = Fake::card(Iommu::On);
    pf.apply(&[], configs).unwrap();
    fake.changes();
    (fake, pf)
}

fn state(pf: &Pf) -> Vec<(Option<String>, Settings)> {
    pf.vfs().unwrap().into_iter().map(|vf| (vf.function.driver, vf.settings)).collect()
}

fn refusal(pf: &Pf, before: &[VfConfig], wanted: &[VfConfig]) -> String {
    let found = (state(pf), pf.is_up());
    let error = pf.apply(before, wanted).unwrap_err().to_string();
    assert_eq!((state(pf), pf.is_up()), found, "{error}");
    error
}

#[test]
fn only_interfaces_with_sriov_are_physical_functions() {
    let (fake, pf) = Fake::card(Iommu::On);
    let system = fake as _;
    assert!(Pf::all_in(&system).iter().map(Pf::name).eq(["eth0"]));
    assert_eq!(pf.pcie_link(), Some(PcieLink { generation: 3, lanes: 8 }));
    assert_eq!((pf.function().numa_node, pf.line_rate(), pf.max_vfs()), (Some(1), Some(1000), 7));
    let error = |name| Pf::find_in(&system, name).unwrap_err().to_string();
    assert!(error("lo").contains("not an SR-IOV physical function"));
    for name in ["eth9", "", "..", "../net/eth0"] {
        assert!(error(name).starts_with("there is no interface"), "{name}");
    }
}

#[test]
fn a_new_vf_has_its_settings_before_it_meets_its_one_driver() {
    let (fake, pf) = Fake::card(Iommu::On);
    pf.apply(&[], &pair()).unwrap();
    assert_eq!(
        fake.changes().join(" "),
        "sriov_drivers_autoprobe=0 sriov_numvfs=2 sriov_drivers_autoprobe=1 0.vlan 0.mac \
         drivers_probe=0000:01:10.0 driver_override=vfio-pci drivers_probe=0000:01:10.1"
    );
    assert!(pf.is_up());
}

#[test]
fn vfs_that_are_as_wanted_are_not_touched_whatever_is_known_of_their_past() {
    let (fake, pf) = set_up(&pair());
    fake.settings.lock().unwrap()[1].mac = GUESTS_CHOICE;
    fake.put_attribute(&address(1), "enable", "1");
    for before in [pair(), Vec::new()] {
        pf.apply(&before, &pair()).unwrap().run().unwrap();
        assert_eq!(fake.changes(), [""; 0]);
    }
    pf.apply(&pair(), &edited(|vfs| vfs[1].settings.vlan = 9)).unwrap();
    assert_eq!(fake.changes(), ["1.vlan"]);
}

#[test]
fn a_refused_setting_is_named_and_all_before_it_is_taken_back() {
    let wanted = edited(|vfs| {
        vfs[0] = VfConfig { driver: Driver::Unbound, ..VfConfig::default() };
        vfs[1].settings.link_state = LinkState::Down;
    });
    let (_, pf) = set_up(&pair());
    assert!(refusal(&pf, &pair(), &wanted).starts_with("igb refuses link_state for VF 1: "));
    refusal(&pf, &pair(), &[wanted.clone(), pair()].concat());
    refusal(&Fake::card(Iommu::On).1, &[], &wanted);
}

#[test]
fn a_vf_in_use_is_neither_destroyed_nor_rebound_and_its_holder_is_named() {
    let (fake, pf) = set_up(&pair());
    let more = edited(|vfs| vfs.push(VfConfig::default()));
    fake.put_attribute(&address(1), "enable", "1");
    assert!(refusal(&pf, &pair(), &[]).contains("VF 1 is in use by a process that cannot be seen"));
    fake.put("proc/42/comm", "qemu\n");
    fs::create_dir(fake.path("proc/42/fd")).unwrap();
    symlink("/dev/vfio/11", fake.path("proc/42/fd/9")).unwrap();
    for wanted in [&more, &edited(|vfs| vfs[1].driver = Driver::Kernel)] {
        assert!(refusal(&pf, &pair(), wanted).contains("VF 1 is in use by qemu (pid 42)"));
    }
    fake.put_attribute(&address(0), "net/vf/flags", "0x1003");
    assert!(refusal(&pf, &pair(), &more).contains("`ip link set vf down`"));
    let lent = |mut vfs: Vec<VfConfig>| {
        vfs[0].user = Some("port.a".into());
        vfs
    };
    assert!(refusal(&pf, &lent(pair()), &lent(more.clone())).contains("VF 0 is in use by port.a"));
    fs::remove_dir_all(fake.device(&address(0), "net/vf")).unwrap();
    assert!(refusal(&pf, &pair(), &more).contains("VF 0 is in use by another network namespace"));
    assert_eq!(fake.changes(), [""; 0]);
}

#[test]
fn a_released_vf_is_reset_and_keeps_no_address() {
    let lent = edited(|vfs| vfs[0].user = Some("port.a".into()));
    let (fake, pf) = set_up(&lent);
    fake.put_attribute(&address(0), "net/vf/flags", "0x1003");
    fake.settings.lock().unwrap()[1].mac = GUESTS_CHOICE;
    pf.apply(&lent, &[VfConfig::default(), VfConfig::default()]).unwrap();
    assert_eq!(fake.changes().iter().filter(|change| *change == "reset=1").count(), 2);
    assert_eq!(state(&pf), vec![(Some("igbvf".into()), Settings::default()); 2]);
}

#[test]
fn the_address_that_a_guest_chose_goes_only_once_the_guest_has() {
    let (fake, pf) = set_up(&pair());
    fake.settings.lock().unwrap()[1].mac = GUESTS_CHOICE;
    for (enable, left) in [("1", GUESTS_CHOICE), ("0", None)] {
        fake.put_attribute(&address(1), "enable", enable);
        pf.reclaim(1, &pair()[1]).unwrap();
        assert_eq!(state(&pf)[1].1.mac, left);
    }
}

#[test]
fn what_the_host_lacks_for_passthrough_comes_with_its_remedy() {
    let refused = |iommu, wanted: &[VfConfig]| refusal(&Fake::card(iommu).1, &[], wanted);
    assert!(refused(Iommu::Off, &pair()).contains("intel_iommu=on"));
    let shared = refused(Iommu::Coarse, &pair());
    assert!(shared.starts_with("VF 1 shares IOMMU group 1 with 0000:01:00.0, which igb drives"));
    let absent = edited(|vfs| vfs[1].driver = Driver::Named("mlx5_vfio_pci".into()));
    assert!(refused(Iommu::On, &absent).contains("`modprobe mlx5_vfio_pci`"));
    assert!(refused(Iommu::On, &vec![VfConfig::default(); 8]).contains("can have 7 VFs, not 8"));
}

#[test]
fn a_user_has_no_hold_on_vfs_that_others_have_made() {
    let lent = edited(|vfs| vfs[0].user = Some("port.a".into()));
    let (fake, pf) = set_up(&[VfConfig::new()]);
    fake.put_attribute(&address(0), "net/vf/flags", "0x1003");
    assert!(refusal(&pf, &lent, &lent).contains("`ip link set vf down`"));
    fake.put_attribute(&address(0), "net/vf/flags", "0x1002");
    pf.apply(&lent, &lent).unwrap().run().unwrap();
    assert_eq!(pf.vf_count(), 1);
    pf.apply(&lent, &lent).unwrap();
    assert!(pf.has(&lent).unwrap());
}

#[test]
fn a_change_from_outside_shows_but_an_address_that_a_guest_chose_does_not() {
    let (fake, pf) = set_up(&pair());
    fake.settings.lock().unwrap()[1].mac = GUESTS_CHOICE;
    assert!(pf.has(&pair()).unwrap());
    let edits: [fn(&mut Vec<VfConfig>); 5] = [
        |vfs| vfs.truncate(1),
        |vfs| vfs[0].settings.vlan = 0,
        |vfs| vfs[0].settings.mac = GUESTS_CHOICE,
        |vfs| vfs[1].driver = Driver::Kernel,
        |vfs| vfs[1] = vfs[1].clone().owner(u32::MAX - 1, 0),
    ];
    for (nth, edit) in edits.into_iter().enumerate() {
        assert!(!pf.has(&edited(edit)).unwrap(), "{nth}");
    }
    assert_eq!(fake.changes(), [""; 0]);
}

#[test]
fn a_card_that_is_busy_and_a_driver_that_is_slow_are_waited_for() {
    let (fake, pf) = Fake::card(Iommu::On);
    *fake.quirks.lock().unwrap() =
        Quirks { busy: 3, makes_interfaces_late: true, ..Quirks::default() };
    pf.apply(&[], &[VfConfig::new().vlan(7, 0).user("port.a")]).unwrap();
    assert_eq!(pf.vf_interface(0).unwrap().name(), "vf");
    assert_eq!(state(&pf)[0].1.vlan, 7);
}

#[test]
fn a_rate_waits_for_the_link_unless_it_is_above_its_speed() {
    let (fake, pf) = Fake::card(Iommu::On);
    let limited = |rate| {
        let mut config = VfConfig::new();
        config.settings.max_tx_rate = rate;
        fake.quirks.lock().unwrap().seeks_link = 3;
        pf.apply(&[], &[config]).is_ok()
    };
    assert_eq!([limited(1001), limited(500)], [false, true]);
    assert_eq!(state(&pf)[0].1.max_tx_rate, 500);
}

#[test]
fn a_card_that_cannot_forget_an_address_gets_another_for_each_vf() {
    let given = [1, 2].map(|last| VfConfig::new().mac([2, 0, 0, 0, 0, last]));
    let (fake, pf) = set_up(&given);
    fake.quirks.lock().unwrap().needs_an_address = true;
    let plain = [VfConfig::new(), VfConfig::new()];
    pf.apply(&given, &plain).unwrap();
    let now = state(&pf).into_iter().map(|(_, settings)| settings.mac);
    let all: BTreeSet<_> = now.chain(given.map(|vf| vf.settings.mac)).flatten().collect();
    assert_eq!(all.len(), 4);
    assert!(pf.has(&plain).unwrap());
}
