//! Interfaces and their VFs. The structures are those of `linux/if_link.h`.

use std::io;

use libc::{RTM_GETLINK, RTM_SETLINK};
use zerocopy::byteorder::network_endian::U16;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::{ask, attribute, split, value, values};
use crate::config::Setting;
use crate::{LinkState, Settings};

pub(crate) const UP: u32 = libc::IFF_UP as u32;
pub(crate) const NO_ARP: u32 = libc::IFF_NOARP as u32;

const IFLA_ADDRESS: u16 = 1;
const IFLA_MTU: u16 = 4;
const IFLA_VFINFO_LIST: u16 = 22;
const IFLA_EXT_MASK: u16 = 29;
const IFLA_VF_INFO: u16 = 1;
const IFLA_VF_MAC: u16 = 1;
const IFLA_VF_VLAN: u16 = 2;
const IFLA_VF_SPOOFCHK: u16 = 4;
const IFLA_VF_LINK_STATE: u16 = 5;
const IFLA_VF_RATE: u16 = 6;
const IFLA_VF_TRUST: u16 = 9;
const IFLA_VF_VLAN_LIST: u16 = 12;
const IFLA_VF_VLAN_INFO: u16 = 1;

const SERVICE_TAG: u16 = 0x88a8;

/// The link states, in the order of their numbers.
const LINK_STATES: [LinkState; 3] = [LinkState::Auto, LinkState::Up, LinkState::Down];

/// `ifinfomsg`.
#[derive(Default, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
struct Header {
    family_and_type: [u16; 2],
    index: u32,
    flags: u32,
    change: u32,
}

/// `ifla_vf_mac`.
#[derive(Default, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
struct Mac {
    vf: u32,
    address: [u8; 6],
    unused: [u8; 26],
}

/// `ifla_vf_vlan`.
#[derive(Default, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
struct Vlan {
    vf: u32,
    id: u32,
    qos: u32,
}

/// `ifla_vf_vlan_info`.
#[derive(FromBytes, Immutable, IntoBytes)]
#[repr(C)]
struct VlanInfo {
    vlan: Vlan,
    protocol: U16,
    padding: u16,
}

/// `ifla_vf_rate`.
#[derive(Default, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
struct Rate {
    vf: u32,
    min: u32,
    max: u32,
}

/// `ifla_vf_spoofchk`, `ifla_vf_trust` and `ifla_vf_link_state`. The setting is all ones where a
/// driver does not have it.
#[derive(FromBytes, Immutable, IntoBytes)]
#[repr(C)]
struct Choice {
    vf: u32,
    setting: u32,
}

fn get(index: u32, mask: i32) -> io::Result<Vec<u8>> {
    let header = Header { index, ..Header::default() };
    let request = [header.as_bytes(), &attribute(IFLA_EXT_MASK, mask.as_bytes())?].concat();
    ask(RTM_GETLINK, 0, request)?.pop().ok_or_else(|| io::ErrorKind::InvalidData.into())
}

fn set(index: u32, kind: u16, value: &[u8]) -> io::Result<()> {
    let header = Header { index, ..Header::default() };
    ask(RTM_SETLINK, 0, [header.as_bytes(), &attribute(kind, value)?].concat()).map(drop)
}

pub(crate) fn flags(index: u32) -> io::Result<u32> {
    Ok(split::<Header>(&get(index, 0)?)?.0.flags)
}

pub(crate) fn set_flags(index: u32, which: u32, on: bool) -> io::Result<()> {
    let flags = if on { which } else { 0 };
    let header = Header { index, flags, change: which, ..Header::default() };
    ask(RTM_SETLINK, 0, header.as_bytes().to_vec()).map(drop)
}

pub(crate) fn set_mtu(index: u32, mtu: u16) -> io::Result<()> {
    set(index, IFLA_MTU, u32::from(mtu).as_bytes())
}

pub(crate) fn address(index: u32) -> io::Result<[u8; 6]> {
    Ok(value(split::<Header>(&get(index, 0)?)?.1, IFLA_ADDRESS)?.unwrap_or_default())
}

pub(crate) fn vf_settings(index: u32) -> io::Result<Vec<Settings>> {
    let reply = get(index, libc::RTEXT_FILTER_VF | libc::RTEXT_FILTER_SKIP_STATS)?;
    let list = values(split::<Header>(&reply)?.1, IFLA_VFINFO_LIST)?.concat();
    values(&list, IFLA_VF_INFO)?.into_iter().map(settings).collect()
}

fn settings(info: &[u8]) -> io::Result<Settings> {
    let choice = |kind| io::Result::Ok(value::<Choice>(info, kind)?.map(|choice| choice.setting));
    let vlan: Vlan = value(info, IFLA_VF_VLAN)?.unwrap_or_default();
    let rate: Rate = value(info, IFLA_VF_RATE)?.unwrap_or_default();
    let tag = value::<VlanInfo>(&values(info, IFLA_VF_VLAN_LIST)?.concat(), IFLA_VF_VLAN_INFO)?;
    let link_state = choice(IFLA_VF_LINK_STATE)?.and_then(|n| LINK_STATES.get(n as usize).copied());
    Ok(Settings {
        mac: value::<Mac>(info, IFLA_VF_MAC)?.map(|mac| mac.address).filter(|&mac| mac != [0; 6]),
        vlan: vlan.id.try_into().unwrap_or(0),
        qos: vlan.qos.try_into().unwrap_or(0),
        service_tag: vlan.id != 0 && tag.is_some_and(|tag| tag.protocol == SERVICE_TAG),
        spoof_check: choice(IFLA_VF_SPOOFCHK)? != Some(0),
        trust: choice(IFLA_VF_TRUST)? == Some(1),
        min_tx_rate: rate.min,
        max_tx_rate: rate.max,
        link_state: link_state.unwrap_or_default(),
    })
}

pub(crate) fn set_vf(index: u32, vf: u32, setting: Setting) -> io::Result<()> {
    let choice = |kind, setting| attribute(kind, Choice { vf, setting }.as_bytes());
    let request = match setting {
        Setting::Mac(mac) => {
            let mac = Mac { vf, address: mac.unwrap_or_default(), ..Mac::default() };
            attribute(IFLA_VF_MAC, mac.as_bytes())
        }
        Setting::Vlan { id, qos, service_tag } => {
            let vlan = Vlan { vf, id: id.into(), qos: qos.into() };
            if service_tag {
                let info = VlanInfo { vlan, protocol: SERVICE_TAG.into(), padding: 0 };
                attribute(IFLA_VF_VLAN_LIST, &attribute(IFLA_VF_VLAN_INFO, info.as_bytes())?)
            } else {
                attribute(IFLA_VF_VLAN, vlan.as_bytes())
            }
        }
        Setting::SpoofCheck(on) => choice(IFLA_VF_SPOOFCHK, on.into()),
        Setting::Trust(on) => choice(IFLA_VF_TRUST, on.into()),
        Setting::Rate { min, max } => attribute(IFLA_VF_RATE, Rate { vf, min, max }.as_bytes()),
        Setting::LinkState(state) => {
            let number = (0..).zip(LINK_STATES).find(|&(_, other)| other == state);
            choice(IFLA_VF_LINK_STATE, number.map_or(0, |(number, _)| number))
        }
    };
    set(index, IFLA_VFINFO_LIST, &attribute(IFLA_VF_INFO, &request?)?)
}
