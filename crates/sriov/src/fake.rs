//! A card in a folder, which reacts to writes as Linux and igb do. The guest tests have the real ones.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{fs, io, thread};

use tempfile::TempDir;

use crate::config::Setting;
use crate::system::{System, text};
use crate::{Pf, Settings};

const PF: &str = "0000:01:00.0";

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Iommu {
    Off,
    /// Whether the slot has no ACS, so that the card is one IOMMU group.
    Coarse,
    On,
}

/// How the card differs from igb.
#[derive(Debug, Default)]
pub(crate) struct Quirks {
    /// How many more requests the card answers with `EAGAIN`.
    pub(crate) busy: u32,
    /// How many rates the card refuses, for want of a link.
    pub(crate) seeks_link: u32,
    pub(crate) needs_an_address: bool,
    pub(crate) makes_interfaces_late: bool,
}

#[derive(Debug)]
pub(crate) struct Fake {
    dir: TempDir,
    iommu: Iommu,
    pub(crate) settings: Mutex<Vec<Settings>>,
    pub(crate) quirks: Mutex<Quirks>,
    changes: Mutex<Vec<String>>,
}

pub(crate) fn address(vf: usize) -> String {
    format!("0000:01:10.{vf}")
}

impl Fake {
    pub(crate) fn card(iommu: Iommu) -> (Arc<Self>, Pf) {
        let (settings, quirks, changes) = Default::default();
        let fake =
            Arc::new(Self { dir: TempDir::new().unwrap(), iommu, settings, quirks, changes });
        for driver in ["igb", "igbvf", "vfio-pci"] {
            fake.put(&format!("sys/bus/pci/drivers/{driver}/unbind"), "");
        }
        fake.add_function(PF, 1);
        for (attribute, value) in [
            ("sriov_totalvfs", "7"),
            ("sriov_drivers_autoprobe", "1"),
            ("numa_node", "1"),
            ("current_link_speed", "8.0 GT/s PCIe"),
            ("current_link_width", "8"),
            ("net/eth0/ifindex", "2"),
            ("net/eth0/flags", "0x1002"),
            ("net/eth0/speed", "1000"),
        ] {
            fake.put_attribute(PF, attribute, value);
        }
        fake.link(&fake.device(PF, "driver"), "sys/bus/pci/drivers/igb");
        fake.put("sys/class/net/lo/ifindex", "1");
        fake.link(&fake.path("sys/class/net/eth0"), &format!("sys/bus/pci/devices/{PF}/net/eth0"));
        fake.link(&fake.device(PF, "net/eth0/device"), &format!("sys/bus/pci/devices/{PF}"));
        let pf = Pf::find_in(&(fake.clone() as _), "eth0").unwrap();
        (fake, pf)
    }

    /// The writes and requests since the last call.
    pub(crate) fn changes(&self) -> Vec<String> {
        std::mem::take(&mut self.changes.lock().unwrap())
    }

    pub(crate) fn device(&self, address: &str, attribute: &str) -> PathBuf {
        self.path(&format!("sys/bus/pci/devices/{address}/{attribute}"))
    }

    pub(crate) fn put(&self, path: &str, value: &str) {
        fs::create_dir_all(self.path(path).parent().unwrap()).unwrap();
        fs::write(self.path(path), value).unwrap();
    }

    pub(crate) fn put_attribute(&self, address: &str, attribute: &str, value: &str) {
        self.put(&format!("sys/bus/pci/devices/{address}/{attribute}"), value);
    }

    fn link(&self, at: &Path, to: &str) {
        symlink(self.path(to), at).unwrap();
    }

    fn add_function(&self, address: &str, group: usize) {
        self.put_attribute(address, "driver_override", "(null)");
        let group = if self.iommu == Iommu::Coarse { 1 } else { group };
        if self.iommu != Iommu::Off {
            self.put(&format!("sys/kernel/iommu_groups/{group}/devices/{address}"), "");
            self.put(&format!("dev/vfio/{group}"), "");
            let group = format!("sys/kernel/iommu_groups/{group}");
            self.link(&self.device(address, "iommu_group"), &group);
        }
    }

    fn set_count(&self, count: usize) {
        let had =
            std::mem::replace(&mut *self.settings.lock().unwrap(), vec![<_>::default(); count]);
        assert!(had.is_empty() || count == 0, "Linux would refuse this");
        for vf in 0..had.len() {
            fs::remove_file(self.device(PF, &format!("virtfn{vf}"))).unwrap();
            fs::remove_dir_all(self.device(&address(vf), "")).unwrap();
        }
        for vf in 0..count {
            self.add_function(&address(vf), 10 + vf);
            let folder = format!("sys/bus/pci/devices/{}", address(vf));
            self.link(&self.device(PF, &format!("virtfn{vf}")), &folder);
            self.probe(&address(vf));
        }
    }

    fn add_interface(&self, address: &str) {
        self.put_attribute(address, "unborn/vf/flags", "0x1002");
        self.put_attribute(address, "unborn/vf/ifindex", "3");
        let (from, to) = (self.device(address, "unborn"), self.device(address, "net"));
        if self.quirks.lock().unwrap().makes_interfaces_late {
            thread::spawn(|| {
                thread::sleep(Duration::from_millis(100));
                fs::rename(from, to)
            });
        } else {
            fs::rename(from, to).unwrap();
        }
    }

    fn probe(&self, address: &str) {
        let driver = match text(self.device(address, "driver_override")).unwrap().as_str() {
            "vfio-pci" => "vfio-pci",
            "(null)" if text(self.device(PF, "sriov_drivers_autoprobe")).unwrap() == "1" => {
                self.add_interface(address);
                "igbvf"
            }
            _ => return,
        };
        self.link(&self.device(address, "driver"), &format!("sys/bus/pci/drivers/{driver}"));
    }
}

impl System for Fake {
    fn root(&self) -> &Path {
        self.dir.path()
    }

    fn write(&self, path: &Path, value: &str) -> io::Result<()> {
        let name = path.file_name().unwrap().to_str().unwrap();
        self.changes.lock().unwrap().push(format!("{name}={}", value.trim()));
        match name {
            "sriov_numvfs" => self.set_count(value.parse().unwrap()),
            "drivers_probe" => self.probe(value),
            "unbind" => {
                fs::remove_file(self.device(value, "driver"))?;
                let _ = fs::remove_dir_all(self.device(value, "net"));
            }
            _ => fs::write(path, value.replace('\n', "(null)"))?,
        }
        Ok(())
    }

    fn load_module(&self, _: &str) {}

    fn settings(&self, _: u32) -> io::Result<Vec<Settings>> {
        Ok(self.settings.lock().unwrap().clone())
    }

    fn set(&self, _: u32, vf: u32, setting: Setting) -> io::Result<()> {
        self.changes.lock().unwrap().push(format!("{vf}.{}", setting.describe().0));
        let mut quirks = self.quirks.lock().unwrap();
        if quirks.busy > 0 {
            quirks.busy -= 1;
            return Err(io::Error::from_raw_os_error(libc::EAGAIN));
        }
        let own = &mut self.settings.lock().unwrap()[vf as usize];
        match setting {
            Setting::Mac(None) if quirks.needs_an_address => {
                return Err(io::Error::from_raw_os_error(libc::EINVAL));
            }
            Setting::Mac(mac) => own.mac = mac,
            Setting::Vlan { id, qos, service_tag: false } => (own.vlan, own.qos) = (id, qos),
            Setting::SpoofCheck(on) => own.spoof_check = on,
            Setting::Trust(on) => own.trust = on,
            Setting::Rate { .. } if quirks.seeks_link > 0 => {
                quirks.seeks_link -= 1;
                return Err(io::Error::from_raw_os_error(libc::EINVAL));
            }
            Setting::Rate { min: 0, max } => own.max_tx_rate = max,
            _ => return Err(io::Error::from_raw_os_error(libc::EOPNOTSUPP)),
        }
        Ok(())
    }

    fn set_up(&self, _: u32, up: bool) -> io::Result<()> {
        self.put_attribute(PF, "net/eth0/flags", if up { "0x1003" } else { "0x1002" });
        Ok(())
    }
}
